#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/strip.h"
#include "core/base/text.h"
#include "core/handles/handles.h"

namespace towline {
namespace {

using core::WorkerAddress;

constexpr absl::string_view kPrefix = "towline:";

}  // namespace

Result<Address> Address::FromBytes(Bytes bytes) {
  if (const Result<WorkerAddress> contents = WorkerAddress::Decode(bytes); !contents.ok()) {
    return contents.status();
  }
  Address address;
  address.bytes_.assign(bytes.begin(), bytes.end());
  return address;
}

Result<Address> Address::Parse(std::string_view text) {
  std::string clean = absl::AsciiStrToLower(core::View(text));
  std::erase_if(clean, absl::ascii_isspace);
  absl::string_view digits = clean;
  // The message does not repeat the text: it may hold a token.
  if (!clean.empty() && (!absl::ConsumePrefix(&digits, kPrefix) || digits.size() % 2 != 0 ||
                         !std::ranges::all_of(digits, absl::ascii_isxdigit))) {
    return Status(Code::kInvalidArgument,
                  "bad worker address: it must be \"towline:\" and pairs of hexadecimal digits");
  }
  return FromBytes(core::AsBytes(absl::HexStringToBytes(digits)));
}

std::string Address::ToString() const {
  if (bytes_.empty()) return {};
  return std::string(kPrefix) + absl::BytesToHexString(core::View(core::AsText(bytes_)));
}

WorkerId Address::worker() const { return WorkerAddress::Decode(bytes_)->ticket.worker; }

Address Address::Compact() const {
  Result<WorkerAddress> contents = WorkerAddress::Decode(bytes_);
  if (!contents.ok()) return {};
  std::ranges::stable_partition(contents->contacts,
                                [](const core::Contact& contact) { return !contact.host_only; });
  contents->contacts.resize(1);
  return core::Handles::Wrap(*contents);
}

}  // namespace towline
