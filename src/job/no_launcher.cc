#include "job/launcher.h"

namespace towline::job {

Result<Roster> MeetThroughLauncher(const Member&, const Deadline&) {
  return Status(Code::kUnavailable,
                "Towline was built without PMIx; set TOWLINE_RANK, TOWLINE_SIZE and TOWLINE_ROOT");
}

}  // namespace towline::job
