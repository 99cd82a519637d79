#include "transport/ib_common/verbs.h"

#include <fcntl.h>
#include <sys/resource.h>

#include <algorithm>
#include <cerrno>

#include "core/base/format.h"
#include "towline/units.h"
#include "transport/ib_common/device_mappings.h"

namespace towline::ib {
namespace {

// Before Linux 5.13, a parent that writes to a pinned page after a fork may get a copy of it, while
// the device goes on with the old one. There libibverbs must keep such pages out of children. It
// refuses if the process has registered memory already; SlotArray guards our buffers even then.
void GuardPinnedPagesAgainstFork(const core::ForkLock&) {
  const auto ask = Verbs().ibv_is_fork_initialized;
  if (ask == nullptr || ask() == IBV_FORK_DISABLED) Verbs().ibv_fork_init();
}

}  // namespace

void DescriptorCloser::operator()(ibv_context* context) const {
  const core::ForkLock lock;
  lock.KeepInChildren(context->cmd_fd);
  lock.KeepInChildren(context->async_fd);
  CountContexts(lock, -1);
  Verbs().ibv_close_device(context);
}

void DescriptorCloser::operator()(ibv_comp_channel* channel) const {
  const core::ForkLock lock;
  lock.KeepInChildren(channel->fd);
  Verbs().ibv_destroy_comp_channel(channel);
}

ContextPtr OpenContext(ibv_device* device) {
  BlankDeviceMappingsInChildren();
  ContextPtr context;  // Its deleter takes the lock, so it must outlive ours.
  const core::ForkLock lock;
  const core::StandardDescriptorGuard guard;
  GuardPinnedPagesAgainstFork(lock);
  context.reset(Verbs().ibv_open_device(device));
  if (context == nullptr) return nullptr;
  CountContexts(lock, 1);
  if (!AdoptEventDescriptor(lock, context->async_fd)) return nullptr;
  // A device that the kernel does not drive has no descriptor for commands.
  if (context->cmd_fd >= 0 && !lock.CloseInChildren(context->cmd_fd)) return nullptr;
  return context;
}

ChannelPtr CreateChannel(ibv_context* context) {
  ChannelPtr channel;
  const core::ForkLock lock;
  const core::StandardDescriptorGuard guard;
  channel.reset(Verbs().ibv_create_comp_channel(context));
  if (channel == nullptr || !AdoptEventDescriptor(lock, channel->fd)) return nullptr;
  return channel;
}

QpPtr CreateWithInlineData(ibv_pd* domain, ibv_qp_init_attr& attributes) {
  constexpr std::uint32_t kStep = 32;
  for (std::uint32_t& wanted = attributes.cap.max_inline_data;; wanted -= std::min(wanted, kStep)) {
    ibv_qp_init_attr granted = attributes;
    errno = EINVAL;  // bnxt_re refuses without setting it.
    QpPtr qp(Verbs().ibv_create_qp(domain, &granted));
    if (qp != nullptr) wanted = std::min(wanted, granted.cap.max_inline_data);
    if (qp != nullptr || wanted == 0) return qp;
  }
}

int ModifyQueuePair(ibv_qp& qp, ibv_qp_attr attributes,
                    std::initializer_list<Transition> transitions) {
  for (const auto& [state, fields] : transitions) {
    if (state == IBV_QPS_RESET && qp.state == IBV_QPS_RESET) continue;
    attributes.qp_state = state;
    if (const int error = Verbs().ibv_modify_qp(&qp, &attributes, IBV_QP_STATE | fields)) {
      return error;
    }
  }
  return 0;
}

Status VerbsFailure(std::string_view action, int error) {
  std::string message = core::Formatted("cannot %s", action);
  rlimit locked{};
  getrlimit(RLIMIT_MEMLOCK, &locked);
  if ((error == ENOMEM || error == EPERM) && locked.rlim_cur != RLIM_INFINITY) {
    core::AppendFormatted(&message,
                          " (locked memory is limited to %s; raise `ulimit -l`, or memlock in "
                          "/etc/security/limits.conf)",
                          FormatSize(locked.rlim_cur));
  }
  return {Code::kUnavailable, message, error};
}

bool IsOutage(const Status& failure) {
  const int error = failure.system_error();
  return error == ETIMEDOUT || error == ENETDOWN || error == ENETUNREACH || error == EHOSTUNREACH;
}

Status WorkFailure(std::string_view what, ibv_wc_status status, std::uint32_t vendor_error) {
  if (status == IBV_WC_WR_FLUSH_ERR) {
    return {Code::kDevice,
            "the device has stopped the queue pair and gives no reason; its link may be down, or "
            "see dmesg"};
  }
  const bool silence = status == IBV_WC_RETRY_EXC_ERR;
  return {silence ? Code::kPeerLost : Code::kDevice,
          core::Formatted("%s %s: %s (work completion status %d, vendor error %#x)", what,
                          silence ? "was not acknowledged" : "failed",
                          Verbs().ibv_wc_status_str(status), status, vendor_error),
          silence ? EHOSTUNREACH : 0};
}

bool AdoptEventDescriptor(const core::ForkLock& lock, int fd) {
  fcntl(fd, F_SETFL, O_NONBLOCK);
  return lock.CloseInChildren(fd);
}

Status WatchInput(core::FdWatcher& watcher, core::EventLoop& loop, int fd,
                  core::FdWatcher::Handler handler) {
  Result<core::FdWatcher> created = core::FdWatcher::Create(loop, fd, std::move(handler));
  if (!created.ok()) return created.status();
  watcher = *std::move(created);
  watcher.Watch({.readable = true, .writable = false});
  return {};
}

}  // namespace towline::ib
