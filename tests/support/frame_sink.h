#pragma once

#include "core/lane/lane.h"

namespace towline::test {

// Reads every frame of a `Reader`, which has the Peek, Consume and Redirect of a lane.
template <typename Reader>
class FrameSink : public core::LaneEvents {
 public:
  explicit FrameSink(Reader& reader) : reader_(reader) {}

  void OnReadable() final {
    while (const core::Frame frame = reader_.Peek()) {
      const core::Scatter destination = OnFrame(frame.header, frame.payload_size);
      core::Scatter rest = destination;
      core::Fill(rest, frame.data);
      reader_.Consume();
      frame.whole() ? OnPayloadEnd() : static_cast<void>(reader_.Redirect(destination));
      if (!WantsMore()) return;
    }
  }
  void OnWritable() final {}
  void OnLaneFailed(const Status&) final {}

 protected:
  ~FrameSink() = default;

 private:
  // Returns where the payload goes. OnPayloadEnd follows.
  virtual core::Scatter OnFrame(Bytes header, std::size_t payload_size) = 0;
  virtual bool WantsMore() { return true; }

  Reader& reader_;
};

}  // namespace towline::test
