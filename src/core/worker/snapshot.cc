#include "core/worker/snapshot.h"

#include <algorithm>
#include <bit>
#include <utility>
#include <variant>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "core/worker/worker_core.h"

namespace towline::core {
namespace {

// Of the pending operations, and of the unreceived messages.
constexpr std::size_t kOldestShown = 32;

using SnapshotValue = std::variant<std::uint64_t, bool, std::string>;
using SnapshotRecord = std::vector<std::pair<const char*, SnapshotValue>>;

struct SnapshotSection {
  const char* label;  // Of each line of text.
  const char* key;    // In JSON.
  std::vector<SnapshotRecord> records;
};

// As text, because JSON's readers may round a number of 64 bits.
std::string HexTag(Tag tag) { return Formatted("0x%x", tag); }

SnapshotRecord DescribeWorker(const WorkerCore& worker) {
  return {
      {"name", worker.log.worker_name()},     {"id", FormatWorkerId(worker.id())},
      {"status", worker.status().ToString()}, {"pending_operations", worker.pending_operations()},
      {"held_bytes", worker.budget.held},     {"budget_bytes", worker.budget.total}};
}

SnapshotRecord DescribeEndpoint(EndpointCore& endpoint) {
  Channel& channel = endpoint.channel();
  const bool connecting = !channel.open() && channel.status().ok();
  return {{"id", static_cast<std::uint64_t>(channel.id())},
          {"peer", channel.peer_name()},
          {"peer_id", FormatWorkerId(channel.peer())},
          {"status", connecting ? "connecting" : channel.status().ToString()},
          {"transport", std::string(channel.transport())},
          {"lane_congested", channel.congested()},
          {"send_credit", channel.credit().balance()},
          {"awaits_credit", channel.credit().waiting()},
          {"granted_credit", channel.window().granted()},
          {"peer_awaits_credit", channel.window().starved()},
          {"held_bytes", channel.window().held()},
          {"messages_sent", channel.counters().messages_sent},
          {"messages_received", channel.counters().messages_received},
          {"failovers", channel.counters().failovers},
          {"replay_bytes", channel.session().log().bytes()}};
}

SnapshotRecord DescribeLane(EndpointId endpoint, const LaneInfo& lane) {
  return {{"endpoint", static_cast<std::uint64_t>(endpoint)},
          {"peer", lane.peer_name},
          {"transport", std::string(lane.transport)},
          {"role", std::string(ToString(lane.role))},
          {"stalled", lane.stalled},
          {"bytes_sent", lane.bytes_sent},
          {"bytes_received", lane.bytes_received},
          {"encrypted", lane.encrypted}};
}

void AddEndpoint(SnapshotRecord& record, const Channel& channel) {
  record.emplace_back("endpoint", static_cast<std::uint64_t>(channel.id()));
  record.emplace_back("peer", channel.peer_name());
}

SnapshotRecord DescribeOperation(const OperationInfo& info) {
  SnapshotRecord record{{"op", std::string(info.kind)}};
  if (info.channel != nullptr) AddEndpoint(record, *info.channel);
  if (info.match) record.emplace_back("tag", HexTag(info.match->tag & info.match->mask));
  if (info.match && info.match->mask != ~Tag{0}) {
    record.emplace_back("mask", HexTag(info.match->mask));
  }
  if (info.length) record.emplace_back("length", *info.length);
  record.emplace_back("awaits", std::string(info.awaits));
  return record;
}

SnapshotRecord DescribeMessage(const UnexpectedMessage& message) {
  SnapshotRecord record{{"kind", message.header.active() ? "active" : "tagged"}};
  AddEndpoint(record, message.receiver.channel());
  record.emplace_back("tag", HexTag(message.tag));
  record.emplace_back("length", message.header.length);
  record.emplace_back("sender_waits", message.header.awaits_answer());
  return record;
}

std::vector<SnapshotSection> Collect(WorkerCore& worker) {
  SnapshotSection endpoints{"endpoint", "endpoints", {}};
  SnapshotSection lanes{"lane", "lanes", {}};
  worker.endpoints().ForEach([&](EndpointCore& endpoint) {
    endpoints.records.push_back(DescribeEndpoint(endpoint));
    for (const LaneInfo& lane : endpoint.channel().lanes()) {
      lanes.records.push_back(DescribeLane(endpoint.channel().id(), lane));
    }
  });

  SnapshotSection operations{"pending", "oldest_operations", {}};
  for (const Task& task : worker.pending) {
    if (operations.records.size() == kOldestShown) break;
    operations.records.push_back(DescribeOperation(static_cast<const Operation&>(task).Describe()));
  }

  std::vector<UnexpectedMessage*> oldest = worker.active_messages.Unhandled();
  for (UnexpectedEntry* entry : worker.unexpected.Oldest(kOldestShown)) {
    oldest.push_back(static_cast<UnexpectedMessage*>(entry));
  }
  std::ranges::sort(oldest, {}, &UnexpectedMessage::age);
  oldest.resize(std::min(oldest.size(), kOldestShown));
  SnapshotSection messages{"unreceived", "oldest_messages", {}};
  for (const UnexpectedMessage* message : oldest) {
    messages.records.push_back(DescribeMessage(*message));
  }
  return {std::move(endpoints), std::move(lanes), std::move(operations), std::move(messages)};
}

// Takes the first character off UTF-8 text. A byte that begins none counts as U+FFFD.
char32_t TakeCodePoint(std::string_view& text) {
  const auto lead = static_cast<unsigned char>(text.front());
  text.remove_prefix(1);
  if (lead < 0x80) return lead;
  const int length = std::countl_one(lead);
  char32_t code = lead & (0x7fU >> length);
  for (int i = 1; i < length; ++i, text.remove_prefix(1)) {
    if (text.empty() || (text.front() & 0xc0) != 0x80) return 0xfffd;
    code = (code << 6) | (static_cast<unsigned char>(text.front()) & 0x3fU);
  }
  const bool valid = length > 1 && code >= 0x80 && code <= 0x10ffff && (code >> 11) != 0x1b;
  return valid ? code : 0xfffd;
}

// Text may be a peer's, so it becomes printable ASCII, with JSON's escapes.
std::string Escape(std::string_view text) {
  std::string escaped;
  while (!text.empty()) {
    const std::uint32_t code = TakeCodePoint(text);
    if (code == '"' || code == '\\') escaped += '\\';
    if (code >= ' ' && code <= '~') {
      escaped += static_cast<char>(code);
    } else if (code <= 0xffff) {
      AppendFormatted(&escaped, "\\u%04x", code);
    } else {
      AppendFormatted(&escaped, "\\u%04x\\u%04x", 0xd7c0 + (code >> 10), 0xdc00 + (code & 0x3ff));
    }
  }
  return escaped;
}

std::string Render(const SnapshotValue& value, SnapshotFormat format) {
  if (const auto* number = std::get_if<std::uint64_t>(&value)) return absl::StrCat(*number);
  if (const auto* flag = std::get_if<bool>(&value)) return *flag ? "true" : "false";
  const std::string text = Escape(std::get<std::string>(value));
  const bool plain = format == SnapshotFormat::kText && !text.empty() &&
                     text.find_first_of(" =\\") == std::string::npos;
  return plain ? text : absl::StrCat("\"", text, "\"");
}

std::string AsLine(const char* label, const SnapshotRecord& record) {
  std::string line = label;
  for (const auto& [key, value] : record) {
    absl::StrAppend(&line, " ", key, "=", Render(value, SnapshotFormat::kText));
  }
  return line + '\n';
}

void AppendJson(std::string* out, const SnapshotRecord& record) {
  const auto field = [](std::string* fields, const auto& entry) {
    absl::StrAppend(fields, "\"", entry.first, "\":", Render(entry.second, SnapshotFormat::kJson));
  };
  absl::StrAppend(out, "{", absl::StrJoin(record, ",", field), "}");
}

}  // namespace

std::string Snapshot(WorkerCore& worker, SnapshotFormat format) {
  const std::vector<SnapshotSection> sections = Collect(worker);
  if (format == SnapshotFormat::kText) {
    std::string text = AsLine("worker", DescribeWorker(worker));
    for (const SnapshotSection& section : sections) {
      for (const SnapshotRecord& record : section.records) text += AsLine(section.label, record);
    }
    return text;
  }
  std::string json = R"({"worker":)";
  AppendJson(&json, DescribeWorker(worker));
  for (const SnapshotSection& section : sections) {
    absl::StrAppend(&json, ",\"", section.key, "\":[",
                    absl::StrJoin(section.records, ",", AppendJson), "]");
  }
  return json + '}';
}

}  // namespace towline::core
