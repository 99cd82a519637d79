// The main of every test program.
#include <gtest/gtest.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>

#ifdef __SANITIZE_THREAD__
// glibc keeps the thread-local memory of a thread that has ended with its cached stack. Whichever
// thread trims that cache frees it, under a lock that ThreadSanitizer cannot see.
extern "C" [[gnu::visibility("default")]] const char* __tsan_default_suppressions() {
  return "race:_dl_deallocate_tls";
}
#endif

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  // A test runner may ignore SIGPIPE, and would hide one from the library (G8).
  std::signal(SIGPIPE, SIG_DFL);
  // The tests assume the defaults, but a log helps to debug them.
  for (const char* variable :
       {"TOWLINE_TRANSPORTS", "TOWLINE_DEVICES", "TOWLINE_GID_INDEX", "TOWLINE_UNEXPECTED_BUDGET",
        "TOWLINE_EAGER_LIMIT", "TOWLINE_PEER_TIMEOUT", "TOWLINE_CONNECT_TIMEOUT",
        "TOWLINE_CLOSE_TIMEOUT", "TOWLINE_SPIN", "TOWLINE_TCP_PORTS", "TOWLINE_SNAPSHOT_INTERVAL",
        "TOWLINE_PROGRESS_THREAD", "TOWLINE_PROGRESS_CPU"}) {
    unsetenv(variable);  // NOLINT(*-mt-unsafe)
  }

  const int result = RUN_ALL_TESTS();
  const int passed = testing::UnitTest::GetInstance()->successful_test_count();
  if (result != 0 || passed != 0 || GTEST_FLAG_GET(list_tests)) return result;
  std::fputs("This suite did not run: the filter matches no test, or all were skipped.\n", stderr);
  return 1;
}
