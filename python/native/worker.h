#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <variant>

#include "inbox.h"
#include "interpreter.h"
#include "towline/job.h"

namespace towline::python {

// An endpoint, which its worker keeps until it ends. So the garbage collector aborts none.
struct Peer {
  Endpoint endpoint;
  std::string private_data;
  Inbox<std::monostate> end;  // It is only ever latched.
};

// What a worker's callbacks need. They must not keep the worker itself alive.
class Peers : public std::enable_shared_from_this<Peers> {
 public:
  const std::shared_ptr<ReadyTokens> ready = std::make_shared<ReadyTokens>();

  // The same for each handle to one endpoint, as long as that has not ended.
  std::shared_ptr<Peer> Keep(Endpoint endpoint, std::string private_data = {});

 private:
  void OnEnd(EndpointId id);

  std::mutex mutex_;
  std::map<EndpointId, std::shared_ptr<Peer>> open_;
};

// What Python's Worker holds. So does each pending operation, and each handle that came from it.
class WorkerState {
 public:
  static std::shared_ptr<WorkerState> Make(std::shared_ptr<Worker> worker,
                                           const std::shared_ptr<Job>& job);
  // For the end of the interpreter.
  static void DestroyAll();

  WorkerState(std::shared_ptr<Worker> worker, const std::shared_ptr<Job>& job)
      : job(job), worker_(std::move(worker)) {}
  WorkerState(const WorkerState&) = delete;
  WorkerState& operator=(const WorkerState&) = delete;
  ~WorkerState() = default;

  // In a forked child. Its locks may be held by threads that are not there.
  bool inherited() const { return generation_ != ForkGeneration(); }
  // Before any use of the worker or its handles.
  void CheckProcess() const;

  // Null once it is destroyed, or Get raises that. Another thread's Destroy takes effect when the
  // last of these has gone.
  std::shared_ptr<Worker> Find();
  std::shared_ptr<Worker> Get();
  // Without the interpreter's lock.
  void Destroy();

  const std::shared_ptr<Peers> peers = std::make_shared<Peers>();
  const std::weak_ptr<Job> job;

 private:
  const std::uint64_t generation_ = ForkGeneration();
  std::mutex mutex_;
  std::shared_ptr<Worker> worker_;
};

using WorkerPtr = std::shared_ptr<WorkerState>;

struct WorkerHandle {
  WorkerPtr worker;
};

inline Status WorkerClosed() { return {Code::kAborted, "the worker is closed"}; }

// One of the library's objects as Python holds it.
template <typename T>
struct Owned {
  T& get() const {
    worker->CheckProcess();
    return *value;
  }

  WorkerPtr worker;
  std::shared_ptr<T> value;
};

void BindWorker(nb::module_& module);
void BindEndpoint(nb::module_& module);
void BindListener(nb::module_& module);
void BindRegion(nb::module_& module);

}  // namespace towline::python
