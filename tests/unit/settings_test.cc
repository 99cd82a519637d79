// Settings and sizes as people type them.
#include <cstdlib>

#include "core/base/text.h"
#include "support/checks.h"

namespace towline::test {
namespace {

using namespace std::chrono_literals;

TEST(Sizes, TheUsualSpellingsAreRead) {
  for (const char* text : {"1048576", "1M", "1m", "1MiB", " 1 mib\r\n", "1024K", "1Mi", "1.0M"}) {
    EXPECT_EQ(Must(ParseSize(text)), 1 << 20) << text;
  }
  EXPECT_EQ(Must(ParseSize("1.5k")), 1536);
  EXPECT_EQ(Must(ParseSize("0")), 0);
  EXPECT_EQ(Must(ParseSize("010")), 10);
  EXPECT_EQ(Must(ParseSize("9223372036854775807 B")), INT64_MAX);
}

TEST(Sizes, ABadOneIsRefusedWithItsCause) {
  for (const char* text : {"", " ", "-1", "1e3", "0x10", "1,024", "1.2.3", "K", "1 K B", "1X"}) {
    EXPECT_CONTAINS(ParseSize(text).status().message(), "is not a size");
  }
  EXPECT_CONTAINS(ParseSize("1MB").status().message(), "is ambiguous: write 1MiB");
  EXPECT_CONTAINS(ParseSize("1.5").status().message(), "not a whole number");
  EXPECT_CONTAINS(ParseSize("99999999T").status().message(), "too large");
}

TEST(Sizes, FormattingIsExactAndReadsBack) {
  EXPECT_EQ(FormatSize(64 << 10), "64 KiB");
  for (const std::uint64_t size : {0ULL, 1ULL, 1025ULL, 3ULL << 20, 5ULL << 40, (1ULL << 40) + 1}) {
    EXPECT_EQ(Must(ParseSize(FormatSize(size))), size);
  }
}

TEST(Options, TheyAreSetByNameAsTheirVariablesWouldBe) {
  WorkerOptions options;
  EXPECT_OK(options.Set("TOWLINE_EAGER_LIMIT", " 1 mib\r\n"));
  EXPECT_OK(options.Set(" Shared", "yes"));
  EXPECT_OK(options.Set("transports", "tcp, shm"));
  EXPECT_OK(options.Set("name", "rank 0"));
  EXPECT_CONTAINS(options.Set("eager_limit", "1G").message(),
                  "eager_limit: 1 GiB is more than 4 MiB");
  EXPECT_CONTAINS(options.Set("shared", "maybe").message(), "neither on nor off");
  EXPECT_CONTAINS(options.Set("eager", "1M").message(), "no setting is called");
  EXPECT_EQ(std::tuple(options.eager_limit, options.shared, options.transports, options.name),
            std::tuple(1 << 20, true, "tcp, shm", "rank 0"));
  EXPECT_OK(options.Set("eager_limit", " "));
  EXPECT_EQ(options.eager_limit, std::nullopt);
}

TEST(Options, EveryVariableIsAName) {
  for (const HostInfo::Setting& setting :
       Must(InspectHost({.transports = "tcp", .devices = "lo"})).settings) {
    EXPECT_OK(WorkerOptions().Set(setting.variable, setting.value));
  }
}

TEST(Times, TheyNeedAUnit) {
  for (const char* text : {"90s", "1.5 MIN", "90000ms\n", "0.025h"}) {
    EXPECT_EQ(Must(ParseDuration(text)), 90s) << text;
  }
  EXPECT_EQ(Must(ParseDuration("0")), 0s);
  EXPECT_EQ(Must(ParseDuration("Never")), kForever);
  EXPECT_CONTAINS(ParseDuration("20").status().message(), "ambiguous");
  EXPECT_CONTAINS(ParseDuration("5m").status().message(), "is not a time");
  EXPECT_CONTAINS(ParseDuration("9999999h").status().message(), "too long");
}

class Settings : public testing::Test {
 protected:
  void Set(const char* variable, const char* value) {
    setenv(variable, value, 1);  // NOLINT(*-mt-unsafe)
    changed_.push_back(variable);
  }
  void TearDown() override {
    for (const char* variable : changed_) unsetenv(variable);  // NOLINT(*-mt-unsafe)
  }

  static std::string InForce(std::string_view variable, const WorkerOptions& options = {}) {
    for (const HostInfo::Setting& setting : Must(InspectHost(options)).settings) {
      if (setting.variable == variable) return setting.value + " from " + setting.origin;
    }
    return "no such setting";
  }

 private:
  std::vector<const char*> changed_;
};

TEST_F(Settings, AnOptionBeatsTheEnvironmentWhichBeatsTheDefault) {
  constexpr const char* kVariable = "TOWLINE_UNEXPECTED_BUDGET";
  Set(kVariable, " ");
  EXPECT_EQ(InForce(kVariable), "64 MiB from default");
  Set(kVariable, "1g\n");
  EXPECT_EQ(InForce(kVariable), "1 GiB from environment");
  EXPECT_EQ(InForce(kVariable, {.unexpected_budget = 1 << 20}), "1 MiB from option");
}

TEST_F(Settings, ABlankListDoesNotOverrideTheEnvironment) {
  constexpr const char* kVariable = "TOWLINE_DEVICES";
  Set(kVariable, "lo");
  EXPECT_EQ(InForce(kVariable, {.devices = " "}), "lo from environment");
  EXPECT_EQ(InForce(kVariable, {.devices = "all"}), "all from option");
}

TEST_F(Settings, ListsIgnoreCaseAndSpaces) {
  Set("TOWLINE_TRANSPORTS", " TCP, \n");
  Set("TOWLINE_DEVICES", "LO ");
  EXPECT_OK(Must(Worker::Create()).Advertise());
}

TEST_F(Settings, OneListOfDevicesServesHostsThatLackSome) {
  for (const char* devices : {"absent0,lo", "lo,absent_hca:1"}) {
    EXPECT_OK(Must(Worker::Create({.devices = devices})).Advertise()) << devices;
  }
  EXPECT_CONTAINS(Worker::Create({.devices = "absent0,absent1"}).status().message(),
                  R"(names "absent0,absent1", but no such interface)");
}

TEST_F(Settings, PortsAreRangesLessWhatIsLeftOut) {
  constexpr const char* kVariable = "TOWLINE_TCP_PORTS";
  Set(kVariable, " ^7002, 65535,7000 - 7009 ,7010\n");
  EXPECT_EQ(InForce(kVariable), "7000-7001,7003-7010,65535 from environment");
  EXPECT_EQ(InForce(kVariable, {.tcp_ports = "All"}), "all from option");
  for (const char* bad :
       {"0", "65536", "9-8", "7000-", "-7000", "1-2-3", "7000:7009", "7,^7", ","}) {
    const Status status = Worker::Create({.tcp_ports = bad}).status();
    EXPECT_FAILS(status, Code::kInvalidArgument) << bad;
    EXPECT_CONTAINS(status.message(), std::string("TOWLINE_TCP_PORTS: \"") + bad);
  }
}

TEST_F(Settings, ThoseOfRdmaAreReadAsPeopleTypeThem) {
  for (const auto& [variable, typed, meant] :
       {std::tuple("TOWLINE_PARTITION_KEY", " 0X80A1\r\n", "0x80a1"),
        {"TOWLINE_FORCE_GRH", "Yes", "on"},
        {"TOWLINE_FORCE_GRH", "OFF ", "off"},
        {"TOWLINE_RDMA_MTU", "1k", "1 KiB"},
        {"TOWLINE_TRAFFIC_CLASS", "AUTO", "auto"},
        {"TOWLINE_RECEIVE_BUFFERS", " 100", "100"}}) {
    Set(variable, typed);
    EXPECT_EQ(InForce(variable), std::string(meant) + " from environment");
  }
}

TEST_F(Settings, ABadValueIsAnErrorThatNamesIt) {
  for (const auto& [variable, value] :
       std::vector<std::pair<const char*, const char*>>{{"TOWLINE_TRANSPORTS", "pigeon"},
                                                        {"TOWLINE_DEVICES", "nosuch0"},
                                                        {"TOWLINE_UNEXPECTED_BUDGET", "1 KiB"},
                                                        {"TOWLINE_EAGER_LIMIT", "lots"},
                                                        {"TOWLINE_PEER_TIMEOUT", "20"},
                                                        {"TOWLINE_CONNECT_TIMEOUT", "0 s"},
                                                        {"TOWLINE_CLOSE_TIMEOUT", "-1s"},
                                                        {"TOWLINE_DC_INITIATORS", "0"},
                                                        {"TOWLINE_DC_INITIATORS", "many"},
                                                        {"TOWLINE_DC_BACK_END", "mlx4"},
                                                        {"TOWLINE_RDMA_NETWORK", "10.1.0/16"},
                                                        {"TOWLINE_RDMA_NETWORK", "10.1.0.0/33"},
                                                        {"TOWLINE_PARTITION_KEY", "8001"},
                                                        {"TOWLINE_PARTITION_KEY", "0x8000"},
                                                        {"TOWLINE_SERVICE_LEVEL", "16"},
                                                        {"TOWLINE_TRAFFIC_CLASS", "256"},
                                                        {"TOWLINE_FORCE_GRH", "maybe"},
                                                        {"TOWLINE_RDMA_MTU", "1500"},
                                                        {"TOWLINE_RC_QUEUE_PAIRS", "17"},
                                                        {"TOWLINE_RECEIVE_BUFFERS", "8"},
                                                        {"TOWLINE_SPIN", "fast"}}) {
    Set(variable, value);
    const std::string error = Worker::Create().status().ToString();
    EXPECT_CONTAINS(error, variable);
    EXPECT_CONTAINS(error, value);
    unsetenv(variable);  // NOLINT(*-mt-unsafe)
  }
  EXPECT_CONTAINS(Worker::Create({.peer_timeout = 1s}).status().message(),
                  "WorkerOptions::peer_timeout: 1 s is less than 3 s");
}

}  // namespace
}  // namespace towline::test
