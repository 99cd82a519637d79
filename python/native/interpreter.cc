#include "interpreter.h"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <cmath>
#include <string>
#include <thread>

namespace towline::python {
namespace {

// It has no lock, which a forked child could inherit held.
struct Process {
  std::atomic<std::thread::id> exiting;
  std::atomic<int> returning = 0;  // Threads on their way to the interpreter's lock.
  std::atomic<NeedsGil*> to_delete = nullptr;
  std::uint64_t fork_generation = 0;
};

Process& ThisProcess() {
  static Process process;
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] {
    ++process.fork_generation;
    process.returning = 0;
  });
  return process;
}

class Warning final : public NeedsGil {
 public:
  explicit Warning(const Status& status)
      : text_("a Towline request failed, and nobody waited for it: " + status.ToString()) {}
  ~Warning() override {
    const nb::error_scope keep_current_exception;
    if (PyErr_WarnFormat(PyExc_RuntimeWarning, 1, "%s", text_.c_str()) != 0)
      PyErr_WriteUnraisable(nullptr);
  }

 private:
  const std::string text_;
};

}  // namespace

// An interpreter that is ending unwinds a daemon thread that asks for its lock, and through a
// destructor that aborts the process.
WithoutGil::~WithoutGil() {
  if (state_ == nullptr) return;
  Process& process = ThisProcess();
  ++process.returning;
  if (const std::thread::id exiting = process.exiting;
      exiting != std::thread::id() && exiting != std::this_thread::get_id()) {
    --process.returning;
    while (true) pause();
  }
  PyEval_RestoreThread(state_);
  --process.returning;
}

void BeginExit() {
  ThisProcess().exiting = std::this_thread::get_id();
  const WithoutGil unlocked;
  while (ThisProcess().returning != 0) std::this_thread::yield();
}

std::uint64_t ForkGeneration() { return ThisProcess().fork_generation; }

void NeedsGil::DeleteLater::operator()(NeedsGil* object) const {
  Process& process = ThisProcess();
  NeedsGil* head = process.to_delete;
  do {
    object->next_ = head;
  } while (!process.to_delete.compare_exchange_weak(head, object));
  if (head != nullptr || process.exiting.load() != std::thread::id()) return;
  Py_AddPendingCall(
      [](void*) {
        DeletePending();
        return 0;
      },
      nullptr);
}

void NeedsGil::DeletePending() {
  std::atomic<NeedsGil*>& list = ThisProcess().to_delete;
  if (list.load(std::memory_order_relaxed) == nullptr) return;
  for (NeedsGil* object = list.exchange(nullptr); object != nullptr;)
    delete std::exchange(object, object->next_);
}

void WarnLater(const Status& unseen) noexcept {
  try {
    NeedsGil::DeleteLater()(new Warning(unseen));
  } catch (const std::bad_alloc&) {  // NOLINT(*-empty-catch): only the warning is lost.
  }
}

void Raise(const Status& status) {
  const nb::object error =
      nb::module_::import_("towline.errors")
          .attr("_from_status")(static_cast<int>(status.code()), Text(status.ToString()),
                                Text(status.peer_name()), Text(status.transport()),
                                static_cast<int>(status.delivery()), status.system_error());
  PyErr_SetObject(error.type().ptr(), error.ptr());
  throw nb::python_error();
}

nb::str Text(std::string_view text) {
  PyObject* decoded = PyUnicode_DecodeUTF8(
      text.empty() ? "" : text.data(), static_cast<Py_ssize_t>(text.size()), "backslashreplace");
  if (decoded == nullptr) throw nb::python_error();
  return nb::steal<nb::str>(decoded);
}

std::uint64_t Unsigned(nb::handle value, const char* name, std::uint64_t max) {
  const nb::object index = nb::steal(PyNumber_Index(value.ptr()));
  if (!index.is_valid()) {
    PyErr_Clear();
    PyErr_Format(PyExc_TypeError, "%s must be an integer, not %S", name,
                 nb::inst_name(value).ptr());
    throw nb::python_error();
  }
  const std::uint64_t number = PyLong_AsUnsignedLongLong(index.ptr());
  if (PyErr_Occurred() == nullptr && number <= max) return number;
  PyErr_Clear();
  Raise({Code::kInvalidArgument, std::string(name) + " must be from 0 to " + std::to_string(max) +
                                     ", not " + nb::str(index).c_str()});
}

Timeout TimeoutOf(nb::handle seconds) {
  if (seconds.is_none()) return kForever;
  const double time = PyFloat_AsDouble(seconds.ptr());
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
  if (std::isnan(time)) Raise({Code::kInvalidArgument, "a timeout must be a number of seconds"});
  return std::chrono::duration<double>(time);
}

}  // namespace towline::python
