#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/base/clock.h"
#include "core/base/crypto.h"
#include "core/base/log.h"
#include "towline/host.h"
#include "towline/options.h"

namespace towline::core {

// The secrets that a worker's peers must share one of: none, one, or two while it is being changed.
// It keeps only keys derived from them, and no error or log line has any part of one.
class Keyring {
 public:
  static constexpr std::size_t kMaxSecrets = 2;
  static constexpr std::size_t kLeastCharacters = 32;

  // From the options or else the environment. It adds its two lines to `report`.
  static Result<Keyring> Resolve(const WorkerOptions& options,
                                 std::vector<HostInfo::Setting>& report);

  bool empty() const { return keys_.empty(); }
  std::span<const Key> keys() const { return keys_; }
  // Of its file. Reload does nothing before then.
  Instant next_read() const { return file_.empty() ? kNever : read_again_at_; }
  void Reload(Instant now, const Log& log);
  // From then on it follows no file. A failure changes nothing.
  Status Replace(std::string_view secrets);

 private:
  std::vector<Key> keys_;
  std::string file_;
  Instant read_again_at_{};
  bool file_is_bad_ = false;
};

}  // namespace towline::core
