#include "core/base/settings.h"

#include <sched.h>

#include <bit>
#include <cstdlib>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "core/base/format.h"
#include "core/base/log.h"
#include "core/base/subnet.h"
#include "core/base/text.h"

namespace towline::core {
namespace {

using namespace std::chrono_literals;
using List = std::vector<std::string>;

// Each kind of setting says how it is read, shown and bounded.
template <typename T, Result<T> (*kParse)(std::string_view), std::string (*kFormat)(T)>
struct Range {
  static Result<T> Parse(std::string_view text) { return kParse(text); }
  static std::string Format(T value) { return kFormat(value); }
  // Empty if it has none.
  std::string Objection(T value) const {
    if (value < min) return "is less than " + kFormat(min);
    return value > max ? "is more than " + kFormat(max) : "";
  }

  T min;
  T max;
};

std::string Tidy(std::string_view text) {
  return absl::AsciiStrToLower(absl::StripAsciiWhitespace(View(text)));
}

Result<LogLevel> ParseLogLevel(std::string_view text) {
  const std::string name = Tidy(text);
  if (name == "warn") return LogLevel::kWarning;
  for (const LogLevel level :
       {LogLevel::kOff, LogLevel::kWarning, LogLevel::kInfo, LogLevel::kDebug}) {
    if (name == FormatLogLevel(level)) return level;
  }
  return Status(Code::kInvalidArgument, Quote(text) + " is not one of off, warning, info, debug");
}

Result<int> ParseIndex(std::string_view text) {
  if (Tidy(text) == "auto") return Settings::kAutomatic;
  if (int index = 0; absl::SimpleAtoi(View(text), &index) && index >= 0) return index;
  return Status(Code::kInvalidArgument, Quote(text) + " is neither a decimal number nor auto");
}

std::string FormatIndex(int index) {
  return index == Settings::kAutomatic ? "auto" : std::to_string(index);
}

// Administrators write these in hexadecimal, so 8001 may not be meant as a decimal number.
Result<int> ParsePartitionKey(std::string_view text) {
  const std::string key = Tidy(text);
  if (key == "auto") return Settings::kAutomatic;
  if (int value = 0; key.starts_with("0x") && absl::SimpleHexAtoi(key, &value)) return value;
  return Status(Code::kInvalidArgument, Quote(text) + " is neither auto nor written like 0x8001");
}

std::string FormatPartitionKey(int key) {
  return key < 0 ? FormatIndex(key) : Formatted("0x%04x", key);
}

Result<bool> ParseSwitch(std::string_view text) {
  const std::string word = Tidy(text);
  bool on = word == "on";
  if (on || word == "off" || absl::SimpleAtob(word, &on)) return on;
  return Status(Code::kInvalidArgument, Quote(text) + " is neither on nor off");
}

std::string FormatSwitch(bool on) { return on ? "on" : "off"; }

Result<int> ParseCount(std::string_view text) {
  if (int count = 0; absl::SimpleAtoi(View(text), &count)) return count;
  return Status(Code::kInvalidArgument, Quote(text) + " is not a whole number");
}

std::string FormatCount(int count) { return std::to_string(count); }

std::string FormatBackEnd(DcBackEnd back_end) {
  if (back_end == DcBackEnd::kAuto) return "auto";
  return back_end == DcBackEnd::kMlx5 ? "mlx5" : "rc";
}

Result<DcBackEnd> ParseBackEnd(std::string_view text) {
  const std::string name = Tidy(text);
  for (const DcBackEnd back_end : {DcBackEnd::kAuto, DcBackEnd::kMlx5, DcBackEnd::kRc}) {
    if (name == FormatBackEnd(back_end)) return back_end;
  }
  return Status(Code::kInvalidArgument, Quote(text) + " is not one of auto, mlx5, rc");
}

std::string FormatEncryption(Encryption encryption) {
  if (encryption == Encryption::kAuto) return "auto";
  return encryption == Encryption::kOff ? "off" : "require";
}

Result<Encryption> ParseEncryption(std::string_view text) {
  const std::string name = Tidy(text);
  if (name == "required") return Encryption::kRequire;
  for (const Encryption value : {Encryption::kOff, Encryption::kAuto, Encryption::kRequire}) {
    if (name == FormatEncryption(value)) return value;
  }
  // The text is not shown: it could be a key.
  return Status(Code::kInvalidArgument,
                "write auto to encrypt TCP, require to stay off RDMA as well, or off");
}

using EncryptionRange = Range<Encryption, ParseEncryption, FormatEncryption>;
using BackEndRange = Range<DcBackEnd, ParseBackEnd, FormatBackEnd>;
using CountRange = Range<int, ParseCount, FormatCount>;
using IndexRange = Range<int, ParseIndex, FormatIndex>;
using SizeRange = Range<std::uint64_t, ParseSize, FormatSize>;
using SwitchRange = Range<bool, ParseSwitch, FormatSwitch>;
using TimeRange = Range<Duration, ParseDuration, FormatDuration>;
using LevelRange = Range<LogLevel, ParseLogLevel, FormatLogLevel>;

struct AnyList {
  static Result<List> Parse(std::string_view text) {
    List items = SplitList(text);
    if (items.size() == 1 && absl::AsciiStrToLower(items[0]) == "all") items.clear();
    return items;
  }
  static std::string Format(const List& items) {
    return items.empty() ? "all" : absl::StrJoin(items, ",");
  }
  static std::string Objection(const List&) { return {}; }
};

struct Networks : AnyList {
  static std::string Objection(const List& items) {
    for (const std::string& item : items) {
      const bool is_name = item.find_first_not_of("0123456789.") != std::string::npos &&
                           item.find_first_of(":/;^ ") == std::string::npos;
      if (is_name || Subnet::Parse(item)) continue;
      return "is not a list of interfaces and subnets, like eth2,10.1.0.0/16; RDMA ports go in "
             "TOWLINE_DEVICES";
    }
    return {};
  }
};

struct PartitionKeys : Range<int, ParsePartitionKey, FormatPartitionKey> {
  std::string Objection(int key) const {
    return (key & 0x7fff) == 0 ? "names no partition" : Range::Objection(key);
  }
};

struct Mtus : SizeRange {
  std::string Objection(std::uint64_t mtu) const {
    return std::has_single_bit(mtu) ? Range::Objection(mtu) : "is not 256, 512, 1K, 2K or 4K";
  }
};

struct AutomaticOrCount : IndexRange {
  std::string Objection(int count) const {
    return count == Settings::kAutomatic ? "" : Range::Objection(count);
  }
};

struct AnyPorts {
  static Result<PortSet> Parse(std::string_view text) { return PortSet::Parse(text); }
  static std::string Format(const PortSet& ports) { return ports.ToString(); }
  static std::string Objection(const PortSet&) { return {}; }
};

// Calls `visit` with the name, the option, the kind and the setting of each that has a variable,
// apart from the secrets, which are the Keyring's.
template <typename Options, typename Visit>
void ForEachSetting(Options& options, Settings& settings, Visit& visit) {
  visit("transports", options.transports, AnyList{}, settings.transports);
  visit("devices", options.devices, AnyList{}, settings.devices);
  visit("tcp_ports", options.tcp_ports, AnyPorts{}, settings.tcp_ports);
  visit("gid_index", options.gid_index, IndexRange{Settings::kAutomatic, 255}, settings.gid_index);
  visit("log", options.log, LevelRange{LogLevel::kOff, LogLevel::kDebug}, settings.log);
  visit("unexpected_budget", options.unexpected_budget, SizeRange{64 << 10, 1ULL << 40},
        settings.unexpected_budget);
  visit("eager_limit", options.eager_limit, SizeRange{0, kMaxEagerLimit}, settings.eager_limit);
  // The kernel counts keepalive in whole seconds, up to about nine hours.
  visit("peer_timeout", options.peer_timeout, TimeRange{3s, 8h}, settings.peer_timeout);
  visit("connect_timeout", options.connect_timeout, TimeRange{1ms, kForever},
        settings.connect_timeout);
  visit("close_timeout", options.close_timeout, TimeRange{1ms, kForever}, settings.close_timeout);
  visit("spin", options.spin, TimeRange{0s, kForever}, settings.spin);
  visit("rc_peers", options.rc_peers, CountRange{0, 1 << 20}, settings.rc_peers);
  visit("dc_initiators", options.dc_initiators, CountRange{1, 64}, settings.dc_initiators);
  visit("dc_back_end", options.dc_back_end, BackEndRange{DcBackEnd::kAuto, DcBackEnd::kRc},
        settings.dc_back_end);
  visit("snapshot_interval", options.snapshot_interval, TimeRange{1s, kForever},
        settings.snapshot_interval);
  visit("rdma_network", options.rdma_network, Networks{}, settings.rdma_network);
  visit("partition_key", options.partition_key, PartitionKeys{{Settings::kAutomatic, 0xffff}},
        settings.partition_key);
  visit("service_level", options.service_level, CountRange{0, 15}, settings.service_level);
  visit("traffic_class", options.traffic_class, IndexRange{Settings::kAutomatic, 255},
        settings.traffic_class);
  visit("force_grh", options.force_grh, SwitchRange{false, true}, settings.force_grh);
  visit("rdma_mtu", options.rdma_mtu, Mtus{{256, 4096}}, settings.rdma_mtu);
  visit("rc_queue_pairs", options.rc_queue_pairs, CountRange{1, kMaxRcQueuePairs},
        settings.rc_queue_pairs);
  visit("receive_buffers", options.receive_buffers, AutomaticOrCount{{kLeastReceiveBuffers, 8192}},
        settings.receive_buffers);
  visit("rails", options.rails, CountRange{1, kMaxRails}, settings.rails);
  visit("lanes_per_link", options.lanes_per_link, CountRange{1, kMaxLanesPerLink},
        settings.lanes_per_link);
  visit("encryption", options.encryption, EncryptionRange{Encryption::kOff, Encryption::kRequire},
        settings.encryption);
  visit("pinned_memory", options.pinned_memory, SizeRange{0, 1ULL << 40}, settings.pinned_memory);
  visit("progress_thread", options.progress_thread, SwitchRange{false, true},
        settings.progress_thread);
  visit("progress_cpu", options.progress_cpu, IndexRange{Settings::kAutomatic, CPU_SETSIZE - 1},
        settings.progress_cpu);
}

// Sets the option of one name from text.
struct Setter {
  template <typename Option, typename Kind, typename T>
  void operator()(std::string_view field, std::optional<Option>& option, Kind kind, T&) {
    if (field != name) return;
    const Result<T> parsed = kind.Parse(text);
    std::string objection(parsed.status().message());
    if (parsed.ok() && !kind.Objection(*parsed).empty()) {
      objection = Formatted("%s %s", kind.Format(*parsed), kind.Objection(*parsed));
    }
    if (Tidy(text).empty()) {
      option.reset();
    } else if (!objection.empty()) {
      outcome = Status(Code::kInvalidArgument, Formatted("%s: %s", field, objection));
      return;
    } else if constexpr (std::is_same_v<Option, std::string>) {
      option = text;
    } else {
      option = *parsed;
    }
    outcome = {};
  }

  std::string_view name;
  std::string_view text;
  Status outcome;
};

// Resolves one setting after another, and keeps the first failure.
class Resolver {
 public:
  template <typename Option, typename Kind, typename T>
  void operator()(const std::string& field, const std::optional<Option>& option, Kind kind,
                  T& value) {
    const std::string variable = VariableOf(field);
    const char* text = std::getenv(variable.c_str());  // NOLINT(concurrency-mt-unsafe)
    const char* origin = "default";
    if (option) {
      origin = "option";
      value = *option;
    } else if (text != nullptr && !absl::StripAsciiWhitespace(text).empty()) {
      origin = "environment";
      Result<T> parsed = kind.Parse(text);
      if (!parsed.ok()) return Fail(variable, parsed.status().message());
      value = *std::move(parsed);
    }
    if (const std::string objection = kind.Objection(value); !objection.empty()) {
      return Fail(option ? "WorkerOptions::" + field : variable,
                  Formatted("%s %s", kind.Format(value), objection));
    }
    report.push_back({variable, kind.Format(value), origin});
  }

  // For an option that is written as its variable is.
  template <typename Kind, typename T>
  void operator()(const std::string& field, const std::optional<std::string>& text, Kind kind,
                  T& value) {
    std::optional<T> option;
    // An application's unused flag must not override the administrator's variable.
    if (text && !absl::StripAsciiWhitespace(*text).empty()) {
      Result<T> parsed = kind.Parse(*text);
      if (!parsed.ok()) return Fail(VariableOf(field), parsed.status().message());
      option = *std::move(parsed);
    }
    (*this)(field, option, kind, value);
  }

  Status status;
  std::vector<HostInfo::Setting> report;

 private:
  static std::string VariableOf(const std::string& field) {
    return "TOWLINE_" + absl::AsciiStrToUpper(field);
  }

  void Fail(const std::string& name, std::string_view why) {
    if (status.ok()) status = Status(Code::kInvalidArgument, Formatted("%s: %s", name, why));
  }
};

}  // namespace

bool Settings::Names(std::string_view wanted, std::string_view device) {
  return absl::EqualsIgnoreCase(View(wanted), View(device)) ||
         absl::EqualsIgnoreCase(View(wanted), View(device.substr(0, device.find(':'))));
}

std::optional<std::size_t> Settings::RankOfDevice(std::string_view name) const {
  const auto found =
      std::ranges::find_if(devices, [name](const auto& wanted) { return Names(wanted, name); });
  if (found == devices.end() && !devices.empty()) return std::nullopt;
  return found - devices.begin();
}

Result<Settings> Settings::Resolve(const WorkerOptions& options) {
  Settings settings;
  Resolver resolver;
  ForEachSetting(options, settings, resolver);
  if (!resolver.status.ok()) return resolver.status;
  settings.spin_is_default =
      std::ranges::find(resolver.report, "TOWLINE_SPIN", &HostInfo::Setting::variable)->origin ==
      "default";
  settings.shared = options.shared;
  settings.progress_thread_calls_back = options.shared && options.progress_thread.value_or(false);

  if (Status status = StartCryptography(); !status.ok()) return status;
  Result<Keyring> keyring = Keyring::Resolve(options, resolver.report);
  if (!keyring.ok()) return keyring.status();
  settings.keyring = *std::move(keyring);
  if (settings.encryption == Encryption::kRequire && settings.keyring.empty()) {
    return Status(Code::kInvalidArgument,
                  "TOWLINE_ENCRYPTION is require, which needs TOWLINE_SECRET or "
                  "TOWLINE_SECRET_FILE; make a secret with `openssl rand -hex 32`");
  }

  for (std::string& name : settings.transports) absl::AsciiStrToLower(&name);
  settings.report = std::move(resolver.report);
  return settings;
}

Status SetOption(WorkerOptions& options, std::string_view field, std::string_view text) {
  std::string name = Tidy(field);
  std::ranges::replace(name, '-', '_');
  if (name.starts_with("towline_")) name.erase(0, name.find('_') + 1);
  Setter setter{name, text, {Code::kInvalidArgument, "no setting is called " + Quote(field)}};
  Settings unused;
  ForEachSetting(options, unused, setter);
  std::optional<bool> shared = options.shared;
  setter("shared", shared, SwitchRange{false, true}, unused.shared);
  options.shared = shared.value_or(false);
  if (name == "name") {
    options.name = text;
  } else if (name == "secret" || name == "secret_file") {
    (name == "secret" ? options.secret : options.secret_file) = text;
  } else {
    return setter.outcome;
  }
  return {};
}

}  // namespace towline::core
