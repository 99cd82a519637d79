#pragma once

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <string>

namespace towline::test {

inline constexpr const char* kOldSecret = "3f9a1c7be2d04856a1b2c3d4e5f60718";
inline constexpr const char* kNewSecret = "Zk8+/q0TnW3u5yXr1pLm7aVcE2dGhJs9oB4iN6tKwYA=";

// It is removed with this object.
class SecretFile {
 public:
  explicit SecretFile(std::string_view text) { Write(text); }
  SecretFile(const SecretFile&) = delete;
  SecretFile& operator=(const SecretFile&) = delete;
  ~SecretFile() { unlink(path_.c_str()); }

  const std::string& path() const { return path_; }
  void Write(std::string_view text) const { std::ofstream(path_) << text; }

 private:
  const std::string path_ = std::filesystem::temp_directory_path() /
                            ("towline-" + std::to_string(getpid()) + '-' +
                             std::to_string(reinterpret_cast<std::uintptr_t>(this)));
};

}  // namespace towline::test
