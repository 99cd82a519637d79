// Brings libfabric's eighteen transfer calls into one form.
#include "provider/endpoint.h"

namespace towline::provider {
namespace {

constexpr auto kSend = Entry<&RdmEndpoint::Send>::Call<fid_ep>;
constexpr auto kReceive = Entry<&RdmEndpoint::Receive>::Call<fid_ep>;

// `Kind` is FI_MSG or FI_TAGGED. `Tag` is nothing for the former, and for the latter the tag and,
// in a receive, the bits to ignore. The calls of one buffer are flattened, so that the compiler
// drops what their flags rule out.
template <std::uint64_t Kind, typename... Tag>
struct Calls {
  static ssize_t Start(auto transfer, fid_ep* endpoint, const BufferList<iovec>& list,
                       std::uint64_t flags, fi_addr_t peer, std::uint64_t data, void* context,
                       std::uint64_t tag = 0, std::uint64_t ignore = 0) {
    return transfer(endpoint,
                    {list.buffers, list.descriptors, list.count, peer, tag, ignore, context, data},
                    Kind | flags);
  }
  static iovec One(const void* buffer, std::size_t size) {
    return {const_cast<void*>(buffer), size};  // NOLINT(*-const-cast)
  }

  static ssize_t Scatter(fid_ep* ep, const iovec* pieces, void** descriptors, std::size_t count,
                         fi_addr_t from, Tag... tag, Tag... ignore, void* context) {
    return Start(kReceive, ep, {pieces, descriptors, count}, kPlainCall, from, 0, context, tag...,
                 ignore...);
  }
  [[gnu::flatten]] static ssize_t Receive(fid_ep* ep, void* buffer, std::size_t size,
                                          void* descriptor, fi_addr_t from, Tag... tag,
                                          Tag... ignore, void* context) {
    const iovec one = One(buffer, size);
    return Scatter(ep, &one, &descriptor, 1, from, tag..., ignore..., context);
  }
  static ssize_t Gather(fid_ep* ep, const iovec* pieces, void** descriptors, std::size_t count,
                        fi_addr_t to, Tag... tag, void* context) {
    return Start(kSend, ep, {pieces, descriptors, count}, kPlainCall, to, 0, context, tag...);
  }
  [[gnu::flatten]] static ssize_t Send(fid_ep* ep, const void* buffer, std::size_t size,
                                       void* descriptor, fi_addr_t to, Tag... tag, void* context) {
    const iovec one = One(buffer, size);
    return Gather(ep, &one, &descriptor, 1, to, tag..., context);
  }
  [[gnu::flatten]] static ssize_t SendData(fid_ep* ep, const void* buffer, std::size_t size,
                                           void* descriptor, std::uint64_t data, fi_addr_t to,
                                           Tag... tag, void* context) {
    const iovec one = One(buffer, size);
    return Start(kSend, ep, {&one, &descriptor, 1}, kPlainCall | FI_REMOTE_CQ_DATA, to, data,
                 context, tag...);
  }
  [[gnu::flatten]] static ssize_t Inject(fid_ep* ep, const void* buffer, std::size_t size,
                                         fi_addr_t to, Tag... tag) {
    const iovec one = One(buffer, size);
    return Start(kSend, ep, {&one, nullptr, 1}, kInjectCall, to, 0, nullptr, tag...);
  }
  [[gnu::flatten]] static ssize_t InjectData(fid_ep* ep, const void* buffer, std::size_t size,
                                             std::uint64_t data, fi_addr_t to, Tag... tag) {
    const iovec one = One(buffer, size);
    return Start(kSend, ep, {&one, nullptr, 1}, kInjectCall | FI_REMOTE_CQ_DATA, to, data, nullptr,
                 tag...);
  }

  template <auto Transfer>
  static ssize_t InFull(fid_ep* ep, const fi_msg* message, std::uint64_t flags) {
    return Start(Transfer, ep, {message->msg_iov, message->desc, message->iov_count}, flags,
                 message->addr, message->data, message->context);
  }
  template <auto Transfer>
  static ssize_t InFull(fid_ep* ep, const fi_msg_tagged* message, std::uint64_t flags) {
    return Transfer(ep, *message, Kind | flags);
  }

  template <typename Table>
  static inline constinit Table table = {.size = sizeof(Table),
                                         .recv = Receive,
                                         .recvv = Scatter,
                                         .recvmsg = InFull<kReceive>,
                                         .send = Send,
                                         .sendv = Gather,
                                         .sendmsg = InFull<kSend>,
                                         .inject = Inject,
                                         .senddata = SendData,
                                         .injectdata = InjectData};
};

}  // namespace

fi_ops_msg* MessageTable() { return &Calls<FI_MSG>::table<fi_ops_msg>; }
fi_ops_tagged* TaggedTable() { return &Calls<FI_TAGGED, std::uint64_t>::table<fi_ops_tagged>; }

}  // namespace towline::provider
