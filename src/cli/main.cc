// The towline program's command line.
#include <sched.h>

#include <CLI/CLI.hpp>
#include <cstdio>
#include <exception>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "cli/check/check.h"
#include "cli/graph/graph.h"
#include "cli/info.h"
#include "cli/output.h"
#include "cli/perf.h"

namespace towline::cli {
namespace {

// CLI11's own conversions read "010" as octal and "-1" as a huge count, and mind white space.
template <typename T>
CLI::Option* AddCount(CLI::App& app, const std::string& name, T& value, std::uint64_t min,
                      std::uint64_t max, const std::string& help) {
  const auto parse = [&value, name, min, max](const std::string& text) {
    std::uint64_t count = 0;
    if (!absl::SimpleAtoi(text, &count) || count < min || count > max) {
      throw CLI::ValidationError(
          name, absl::StrFormat("\"%s\" is not a whole number from %d to %d", text, min, max));
    }
    value = count;
  };
  return app.add_option_function<std::string>(name, parse, help)->type_name("N");
}

// `choices` names the enumerators in order.
template <typename Enum>
CLI::Option* AddChoice(CLI::App& app, const std::string& name, Enum& value,
                       const std::vector<std::string>& choices, const std::string& help) {
  const std::string all = absl::StrJoin(choices, "|");
  const auto parse = [&value, name, choices, all](const std::string& text) {
    const auto found =
        std::ranges::find(choices, absl::AsciiStrToLower(absl::StripAsciiWhitespace(text)));
    if (found == choices.end()) {
      throw CLI::ValidationError(name, absl::StrFormat("\"%s\" is not one of %s", text, all));
    }
    value = static_cast<Enum>(found - choices.begin());
  };
  return app.add_option_function<std::string>(name, parse, help)->type_name(all);
}

std::uint64_t ReadSize(const std::string& name, const std::string& text) {
  if (text.size() > 1 && text.front() == '0' &&
      absl::ascii_isdigit(static_cast<unsigned char>(text[1]))) {
    throw CLI::ValidationError(name, '"' + text + "\" is ambiguous: commas separate sizes");
  }
  const Result<std::uint64_t> size = ParseSize(text);
  if (!size.ok()) throw CLI::ValidationError(name, std::string(size.status().message()));
  return *size;
}

CLI::Option* AddSizes(CLI::App& app, std::vector<std::uint64_t>& sizes) {
  const auto parse = [&sizes](const std::string& text) {
    for (const std::string& item : std::vector<std::string>(absl::StrSplit(text, ','))) {
      sizes.push_back(ReadSize("--size", item));
    }
  };
  return app
      .add_option_function<std::string>("--size", parse,
                                        "Message sizes, such as 8 or 64K,1M (default: a sweep)")
      ->type_name("SIZE[,SIZE...]");
}

struct PerfCommand {
  explicit PerfCommand(CLI::App& app) {
    CLI::App& perf =
        *app.add_subcommand("perf", "Measure latency or bandwidth between two processes");
    CLI::Option* listen_flag =
        perf.add_option("--listen", listen, "Serve clients, one after another")
            ->type_name("HOST:PORT");
    perf.add_flag("--once", options.once, "Exit after the first client")->needs(listen_flag);
    const auto set_max_memory = [this](const std::string& text) {
      options.max_memory =
          std::min(ReadSize("--max-memory", text), 3 * Plan::kMaxMemory) >> 20 << 20;
      if (options.max_memory == 0) throw CLI::ValidationError("--max-memory", "it is under 1MiB");
    };
    perf.add_option_function<std::string>("--max-memory", set_max_memory,
                                          "The most that a client may have allocated (default: 1G)")
        ->type_name("SIZE")
        ->needs(listen_flag);
    perf.add_option("--transport", options.transport, "Use only this transport")->type_name("NAME");
    perf.add_flag("--shared", options.shared, "Use a worker that threads could share");
    AddChoice(perf, "--memory", options.memory, {"host", "cuda"},
              "Where this side's buffers lie, and a local peer's");
    AddCount(perf, "--cpu", options.cpu, 0, CPU_SETSIZE - 1,
             "Run on this CPU; a local peer takes the next");

    const std::vector<CLI::Option*> client_options = {
        perf.add_option("address", server, "The server (default: a local peer, on loopback)")
            ->type_name("HOST:PORT"),
        AddChoice(perf, "--test", options.test, {kTestNames.begin(), kTestNames.end()},
                  "Default: latency. Duplex is bandwidth each way at once"),
        AddChoice(perf, "--op", options.op, {kOpNames.begin(), kOpNames.end()},
                  "Tagged (default) or active messages, or a one-sided operation"),
        AddSizes(perf, options.sizes),
        AddCount(perf, "--iterations", options.iterations, 1, Plan::kMaxIterations,
                 "Timed messages of each size (default: by size)"),
        AddCount(perf, "--window", options.window, 1, Plan::kMaxWindow,
                 "Outstanding sends in a bandwidth test (default: 32)"),
        perf.add_flag("--verify", options.verify, "Check every byte; this is timed too"),
        perf.add_flag("--poll", options.poll, "Both sides poll and never sleep; each needs a CPU"),
        perf.add_flag("--cold", options.cold,
                      "Take buffers in turn from 512 MiB, which no cache holds"),
        perf.add_option_function<std::string>(
                "--beside",
                [this](const auto& text) { options.beside = ReadSize("--beside", text); },
                "Meanwhile, stream messages of this size to the server")
            ->type_name("SIZE"),
        perf.add_option_function<std::string>(
                "--offset",
                [this](const auto& text) {
                  options.offset = ReadSize("--offset", text);
                  if (options.offset >= Plan::kPage) {
                    throw CLI::ValidationError("--offset", "it must be less than 4096");
                  }
                },
                "Buffers start this far into a page, and not where malloc puts them")
            ->type_name("SIZE"),
        perf.add_flag("--unregistered", options.unregistered,
                      "Put from and get into memory that is in no region"),
        perf.add_flag("--json", options.json, "One object a line")};
    for (CLI::Option* option : client_options) option->excludes(listen_flag);
  }

  Status Run() const {
    if (!listen) return Measure(server, options);
    return Serve(*listen, options,
                 [](const std::string& address) { return PrintLine("listening on " + address); });
  }

  std::optional<std::string> listen;
  std::optional<std::string> server;
  PerfOptions options;
};

// A bare number is seconds.
Duration ReadTimeout(const std::string& text) {
  double seconds = 0;
  const Result<Duration> time = ParseDuration(absl::SimpleAtod(text, &seconds) ? text + "s" : text);
  if (!time.ok()) throw CLI::ValidationError("--timeout", std::string(time.status().message()));
  if (*time < std::chrono::milliseconds(100) || *time > std::chrono::hours(24)) {
    throw CLI::ValidationError("--timeout", "it must be from 0.1 seconds to 24 hours");
  }
  return *time;
}

struct GraphCommand {
  explicit GraphCommand(CLI::App& app)
      : command(*app.add_subcommand("graph", "Measure the bandwidth between all ranks of a job")) {
    const auto read_size = [this](const std::string& text) {
      options.load.size = ReadSize("--size", text);
      if (options.load.size == 0 || options.load.size > Load::kMaxSize) {
        throw CLI::ValidationError("--size",
                                   "it must be from 1 B to " + FormatSize(Load::kMaxSize));
      }
    };
    command.add_option_function<std::string>("--size", read_size, "Of a message (default: 1 MiB)")
        ->type_name("SIZE");
    AddCount(command, "--iterations", options.load.iterations, 1, Load::kMaxIterations,
             "Windows of messages for each pair (default: 10)");
    AddCount(command, "--window", options.load.window, 1, Load::kMaxWindow,
             "Outstanding messages (default: 10)");
    command.add_option("--transport", options.transport, "Use only this transport")
        ->type_name("NAME");
    command
        .add_option_function<std::string>(
            "--timeout", [this](const auto& text) { options.timeout = ReadTimeout(text); },
            "For all ranks to join (default: 60), and for a rank to answer (default: 20)")
        ->type_name("SECONDS");
    AddCount(command, "--ranks", options.ranks, 1, GraphOptions::kMaxLocalRanks,
             "Start this many processes on this host (default: be one rank of a job)");
    command.add_flag("--json", options.json, "One object a pair, and no tables");
    command.add_option("--svg", options.svg, "Also draw a heat map")->type_name("FILE");
  }

  int Run() const {
    return options.ranks ? GraphLocally(options, *options.ranks) : GraphAsRank(options, {});
  }

  CLI::App& command;
  GraphOptions options;
};

struct CheckCommand {
  explicit CheckCommand(CLI::App& app)
      : command(
            *app.add_subcommand("check", "Try every port and transport, and say what to mend")) {
    CLI::Option* listen_flag =
        command.add_option("--listen", listen, "Be the other end of clients' checks")
            ->type_name("HOST:PORT");
    command.add_flag("--once", options.once, "Exit after the first client")->needs(listen_flag);
    command.add_option("address", server, "The other end (default: this host)")
        ->type_name("HOST:PORT")
        ->excludes(listen_flag);
    command
        .add_option_function<std::string>(
            "--timeout", [this](const auto& text) { options.timeout = ReadTimeout(text); },
            "For each step of a trial (default: 10)")
        ->type_name("SECONDS")
        ->excludes(listen_flag);
    command.add_flag("--json", options.json, "One JSON object")->excludes(listen_flag);
  }

  Status Run() const { return listen ? ServeChecks(*listen, options) : Check(server, options); }

  CLI::App& command;
  std::optional<std::string> listen;
  std::optional<std::string> server;
  CheckOptions options;
};

int Main(int argc, char** argv) {
  CLI::App app("Inspects, checks and measures Towline's transports.", "towline");
  app.set_version_flag("--version", "towline " + std::string(Version()));
  app.require_subcommand(0, 1);
  bool json = false;
  CLI::App* info = app.add_subcommand("info", "Show transports, devices and settings");
  info->add_flag("--json", json, "One JSON object");
  CheckCommand check(app);  // NOLINT(misc-const-correctness)
  PerfCommand perf(app);    // NOLINT(misc-const-correctness): parsing fills it in.
  GraphCommand graph(app);  // NOLINT(misc-const-correctness)

  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& done) {
    return app.exit(done);
  } catch (const CLI::ParseError& error) {
    return Complain(std::string(error.what()) + " (see --help)", kExitUsage);
  }
  if (app.get_subcommands().empty()) {
    return Complain("name a command: info, check, perf or graph (see --help)", kExitUsage);
  }

  if (graph.command.parsed()) return graph.Run();
  Status status;
  if (info->parsed()) {
    status = Info(json);
  } else {
    status = check.command.parsed() ? check.Run() : perf.Run();
  }
  return status.ok() ? 0 : Complain(status);
}

}  // namespace
}  // namespace towline::cli

int main(int argc, char** argv) {
  try {
    return towline::cli::Main(argc, argv);
  } catch (const std::bad_alloc&) {
    return towline::cli::Complain("out of memory");
  } catch (const std::exception& error) {
    return towline::cli::Complain(error.what());
  }
}
