// Copies a file of any size between two processes, in a few MiB of memory.
//
//   copy_file receive HOST:PORT DESTINATION
//   copy_file send HOST:PORT SOURCE
//
// The sender announces the size as private data, streams blocks and shuts down sending. The
// receiver answers with an empty verdict once the file is on disk, or with what went wrong.
#include <towline/towline.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <charconv>
#include <chrono>
#include <cstdio>
#include <filesystem>
#include <iostream>
#include <memory>
#include <string>
#include <vector>

namespace {

namespace fs = std::filesystem;
using towline::Code;
using towline::Endpoint;
using towline::Status;
using towline::Worker;

using File = std::unique_ptr<std::FILE, int (*)(std::FILE*)>;

constexpr towline::Tag kBlockTag = 1;
constexpr towline::Tag kVerdictTag = 2;
constexpr std::size_t kMiB = 1 << 20;

// One of the blocks in flight. The request comes last, so that it ends before its buffer.
struct Block {
  std::vector<std::byte> bytes = std::vector<std::byte>(kMiB);
  towline::Request request;
};
using Window = std::array<Block, 4>;

Status FileError(const char* verb, const fs::path& path) {
  const int error = errno;
  return {Code::kUnavailable, std::string("cannot ") + verb + ' ' + path.string(), error};
}

// Redrawn in place on a terminal; elsewhere a line every few seconds.
class ProgressBar {
 public:
  explicit ProgressBar(std::uint64_t total) : total_(total) {}
  ~ProgressBar() {
    Draw();
    if (terminal_) std::cerr << '\n';
  }

  std::uint64_t done() const { return done_; }

  void Add(std::uint64_t bytes) {
    done_ += bytes;
    if (Clock::now() - drawn_ > std::chrono::milliseconds(terminal_ ? 100 : 5000)) Draw();
  }

 private:
  using Clock = std::chrono::steady_clock;

  void Draw() {
    drawn_ = Clock::now();
    const std::uint64_t percent = done_ >= total_ ? 100 : done_ * 100 / total_;
    const double mib = static_cast<double>(done_) / kMiB;
    const double seconds = std::chrono::duration<double>(drawn_ - start_).count();
    const std::string bar(percent * 30 / 100, '#');
    std::fprintf(stderr, "[%-30s] %3d%% %10.1f MiB %7.0f MiB/s%c", bar.c_str(),
                 static_cast<int>(percent), mib, mib / seconds, terminal_ ? '\r' : '\n');
  }

  const bool terminal_ = isatty(STDERR_FILENO) != 0;
  const std::uint64_t total_;
  std::uint64_t done_ = 0;
  const Clock::time_point start_ = Clock::now();
  Clock::time_point drawn_ = start_;
};

Status SendBlocks(Endpoint& receiver, std::FILE* file, const fs::path& path, std::uint64_t size) {
  Window window;
  ProgressBar bar(size);
  for (std::size_t turn = 0; std::feof(file) == 0; ++turn) {
    Block& block = window[turn % window.size()];
    if (block.request && !block.request.Wait().ok()) return block.request.Wait().status;
    const std::size_t length = std::fread(block.bytes.data(), 1, block.bytes.size(), file);
    if (std::ferror(file) != 0) return FileError("read", path);
    block.request = receiver.Send(kBlockTag, std::span(block.bytes).first(length));
    bar.Add(length);
  }
  return receiver.CloseSend().Wait().status;
}

Status Send(Worker& worker, const char* address, const fs::path& path) {
  std::error_code error;
  const std::uint64_t size = fs::file_size(path, error);
  if (error) return {Code::kUnavailable, "cannot send " + path.string(), error.value()};
  const File file(std::fopen(path.c_str(), "rb"), std::fclose);
  if (!file) return FileError("open", path);

  const std::string size_text = std::to_string(size);
  auto receiver = worker.Connect(address, {.private_data = std::as_bytes(std::span(size_text))});
  if (!receiver.ok()) return receiver.status();
  if (!receiver->Flush().Wait().ok()) return receiver->status();

  std::string problem(8192, ' ');
  auto verdict = receiver->Receive(kVerdictTag, std::as_writable_bytes(std::span(problem)));
  Status sent = SendBlocks(*receiver, file.get(), path, size);
  // A receiver that gives up cancels its receives, says why and closes.
  const bool gave_up = sent.code() == Code::kDeclined || sent.code() == Code::kPeerClosed;
  if (!sent.ok() && !gave_up) return sent;
  const towline::Completion answer = verdict.Wait();
  if (!answer.ok()) return answer.status;
  std::ignore = receiver->Close().Wait();  // The verdict has settled the matter.
  if (answer.envelope.length == 0) return sent;
  problem.resize(answer.envelope.length);
  std::ranges::replace_if(problem, [](unsigned char c) { return c < ' ' || c > '~'; }, '?');
  return {Code::kDeclined, "the receiver says: " + problem};
}

Status ReceiveBlocks(Endpoint& sender, std::FILE* file, const fs::path& path, std::uint64_t size) {
  Window window;
  for (Block& block : window) block.request = sender.Receive(kBlockTag, block.bytes);
  ProgressBar bar(size);
  for (std::size_t turn = 0;; ++turn) {
    Block& block = window[turn % window.size()];
    const towline::Completion got = block.request.Wait();
    if (got.status.code() == Code::kPeerClosed) break;  // A clean end; a crash has another code.
    if (!got.ok()) return got.status;
    const std::size_t length = got.envelope.length;
    if (std::fwrite(block.bytes.data(), 1, length, file) != length) return FileError("write", path);
    block.request = sender.Receive(kBlockTag, block.bytes);
    bar.Add(length);
  }
  if (bar.done() != size) return {Code::kTruncated, "the source changed size while it was read"};
  return std::fflush(file) == 0 && fsync(fileno(file)) == 0 ? Status() : FileError("write", path);
}

// Waits for the first caller who announces a size.
towline::Result<Endpoint> AwaitSender(Worker& worker, const char* address, std::uint64_t& size) {
  Endpoint sender;
  const auto listener = worker.Listen(address, [&](towline::ConnectionRequest request) {
    const auto* text = reinterpret_cast<const char*>(request.private_data().data());
    if (sender ||
        std::from_chars(text, text + request.private_data().size(), size).ec != std::errc{}) {
      return request.Reject("this is a copy_file receiver, for one file");
    }
    sender = request.Accept();
  });
  if (!listener.ok()) return listener.status();
  std::cout << "listening on " << listener->host_port() << '\n' << std::flush;
  while (!sender) worker.Wait();
  return sender;
}

Status Receive(Worker& worker, const char* address, const fs::path& path) {
  std::error_code error;
  if (fs::exists(path, error) && !fs::is_regular_file(path, error)) {
    return {Code::kInvalidArgument, path.string() + " is not a regular file; name the new file"};
  }
  std::uint64_t size = 0;
  auto sender = AwaitSender(worker, address, size);
  if (!sender.ok()) return sender.status();

  // The destination is replaced only by a whole file.
  const fs::path partial = path.string() + ".partial-" + std::to_string(getpid());
  const File file(std::fopen(partial.c_str(), "wbx"), std::fclose);
  Status status = file ? ReceiveBlocks(*sender, file.get(), path, size) : FileError("create", path);
  if (status.ok() && std::rename(partial.c_str(), path.c_str()) != 0) {
    status = FileError("replace", path);
  }
  if (file && !status.ok()) fs::remove(partial, error);

  const std::string problem = status.ok() ? "" : status.ToString();
  const towline::Request verdict = sender->Send(kVerdictTag, std::as_bytes(std::span(problem)));
  std::ignore = sender->Close().Wait();  // The file is what it is, whether or not the sender hears.
  return status;
}

}  // namespace

int main(int argc, char** argv) {
  const std::string role = argc == 4 ? argv[1] : "";
  if (role != "send" && role != "receive") {
    std::cerr << "usage: copy_file receive HOST:PORT DESTINATION\n"
                 "       copy_file send HOST:PORT SOURCE\n";
    return 2;
  }
  auto worker = Worker::Create();
  const auto run = role == "send" ? Send : Receive;
  const Status status = worker.ok() ? run(*worker, argv[2], argv[3]) : worker.status();
  if (!status.ok()) std::cerr << "copy_file: " << status << '\n';
  return status.ok() ? 0 : 1;
}
