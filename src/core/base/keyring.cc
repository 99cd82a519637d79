#include "core/base/keyring.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "core/base/format.h"
#include "core/base/text.h"
#include "core/base/unique_fd.h"

namespace towline::core {
namespace {

constexpr std::size_t kLongestSecretText = 4096;

Status BadSecret(std::string_view why) {
  return {Code::kInvalidArgument, Formatted("%s; make one with `openssl rand -hex 32`", why)};
}

// What would be long enough, but is far more likely a mistake that anybody could guess.
const char* WhyNoSecret(absl::string_view secret) {
  if (!std::ranges::all_of(secret, [](unsigned char c) { return absl::ascii_isgraph(c); })) {
    return "the secret is not one word of ASCII text; between two, put a comma or a new line";
  }
  if (absl::StartsWith(secret, "${") || absl::StartsWith(secret, "$(")) {
    return "the secret is a shell's expression that was not expanded";
  }
  if (absl::StrContains(secret, '/') && access(std::string(secret).c_str(), F_OK) == 0) {
    return "the secret is the path of a file, which belongs in TOWLINE_SECRET_FILE";
  }
  return nullptr;
}

Result<std::vector<Key>> ParseSecrets(std::string_view typed) {
  const absl::string_view text = absl::StripPrefix(View(typed), "\xef\xbb\xbf");
  if (text.size() > kLongestSecretText) return BadSecret("the secret is longer than 4 KiB");
  std::vector<absl::string_view> secrets;
  for (const absl::string_view line : absl::StrSplit(text, absl::ByAnyChar("\r\n"))) {
    if (absl::StartsWith(absl::StripAsciiWhitespace(line), "#")) continue;
    for (const absl::string_view secret : absl::StrSplit(line, ',', absl::SkipWhitespace())) {
      secrets.push_back(absl::StripAsciiWhitespace(secret));
    }
  }
  if (secrets.empty()) return BadSecret("the secret is empty, or only a comment");
  if (secrets.size() > Keyring::kMaxSecrets) {
    return BadSecret("there are more than two secrets, since a comma or a new line ends one");
  }
  std::vector<Key> keys;
  for (const absl::string_view secret : secrets) {
    if (const char* why = WhyNoSecret(secret)) return BadSecret(why);
    if (secret.size() < Keyring::kLeastCharacters) {
      return BadSecret(Formatted(
          "%s too short to be safe: it needs %d characters",
          secrets.size() == 1 ? "the secret is" : "a comma or a new line ends a secret, and one is",
          Keyring::kLeastCharacters));
    }
    keys.push_back(Mac(std::as_bytes(std::span(secret)), "towline secret"));
  }
  return keys;
}

// No error shows the path, which may be the secret itself, put in the wrong variable.
Result<std::vector<Key>> ReadSecrets(const std::string& path) {
  const UniqueFd file =
      UniqueFd::Open([&] { return open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK); });
  struct stat info{};
  if (!file.valid() || fstat(file.get(), &info) != 0) {
    const int error = errno;
    return Status(Code::kInvalidArgument, "cannot open the file that it names", error);
  }
  if (!S_ISREG(info.st_mode)) {
    return Status(Code::kInvalidArgument, "it must name a regular file, which can be read again");
  }
  std::string text(kLongestSecretText + 4, '\0');
  const ssize_t size = read(file.get(), text.data(), text.size());
  if (size < 0) {
    const int error = errno;
    return Status(Code::kInvalidArgument, "cannot read the file that it names", error);
  }
  return ParseSecrets(std::string_view(text).substr(0, static_cast<std::size_t>(size)));
}

// One of the two ways to give a secret.
struct SecretSource {
  const char* variable;
  const char* field;
  std::optional<std::string> value{};
};

// An application's unused flag must not override the administrator's variable.
std::optional<std::string> UnlessBlank(const std::optional<std::string>& option) {
  return option && !absl::StripAsciiWhitespace(*option).empty() ? option : std::nullopt;
}

}  // namespace

Result<Keyring> Keyring::Resolve(const WorkerOptions& options,
                                 std::vector<HostInfo::Setting>& report) {
  SecretSource text{"TOWLINE_SECRET", "WorkerOptions::secret", UnlessBlank(options.secret)};
  SecretSource file{"TOWLINE_SECRET_FILE", "WorkerOptions::secret_file",
                    UnlessBlank(options.secret_file)};
  const bool by_option = text.value || file.value;
  // A blank variable counts as set: a script that failed to fill it must not leave us open.
  for (SecretSource* source : {&text, &file}) {
    const char* value = std::getenv(source->variable);  // NOLINT(concurrency-mt-unsafe)
    if (!by_option && value != nullptr) source->value = value;
  }
  const auto name = [by_option](const SecretSource& source) {
    return by_option ? source.field : source.variable;
  };
  if (text.value && file.value) {
    return Status(Code::kInvalidArgument,
                  Formatted("%s and %s are both set; give one", name(text), name(file)));
  }

  Keyring keyring;
  if (file.value) {
    std::error_code ignored;  // The application may change its directory later.
    keyring.file_ =
        std::filesystem::absolute(std::string(absl::StripAsciiWhitespace(*file.value)), ignored);
  }
  if (text.value || file.value) {
    Result<std::vector<Key>> keys =
        file.value ? ReadSecrets(keyring.file_) : ParseSecrets(text.value.value_or(""));
    if (const Status& why = keys.status(); !why.ok()) {
      return Status(why.code(), Formatted("%s: %s", name(file.value ? file : text), why.message()),
                    why.system_error());
    }
    keyring.keys_ = *std::move(keys);
  }
  const char* origin = by_option ? "option" : "environment";
  const char* count = keyring.keys_.size() == 1 ? "one is set" : "two are set";
  report.push_back(
      {text.variable, keyring.empty() ? "none" : count, keyring.empty() ? "default" : origin});
  report.push_back(
      {file.variable, file.value ? keyring.file_ : "none", file.value ? origin : "default"});
  return keyring;
}

void Keyring::Reload(Instant now, const Log& log) {
  if (now < next_read()) return;
  read_again_at_ = now + std::chrono::seconds(1);
  Result<std::vector<Key>> keys = ReadSecrets(file_);
  // It may be in the middle of being written.
  const bool was_bad = std::exchange(file_is_bad_, !keys.ok());
  if (file_is_bad_ && !was_bad) {
    log(LogLevel::kWarning, "op=secret keeps what it has: TOWLINE_SECRET_FILE: %s",
        keys.status().ToString());
  }
  if (keys.ok() && *keys != keys_) {
    keys_ = *std::move(keys);
    log(LogLevel::kInfo, "op=secret has read %d from TOWLINE_SECRET_FILE", keys_.size());
  }
}

Status Keyring::Replace(std::string_view secrets) {
  if (empty()) {
    return {Code::kInvalidArgument,
            "a worker that began without a secret may have let anybody in, and cannot take one"};
  }
  Result<std::vector<Key>> keys = ParseSecrets(secrets);
  if (!keys.ok()) return keys.status();
  keys_ = *std::move(keys);
  file_.clear();
  return {};
}

}  // namespace towline::core
