// Exchanging addresses through a launcher's PMIx server.
#pragma once

#include "job/roster.h"

namespace towline::job {

Result<Roster> MeetThroughLauncher(const Member& self, const Deadline& deadline);

}  // namespace towline::job
