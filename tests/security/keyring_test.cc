// Secrets as people give them.
#include <openssl/conf.h>
#include <openssl/ssl.h>

#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "security/secrets.h"
#include "support/process.h"
#include "support/testbed.h"

namespace towline::test {
namespace {

std::vector<core::Key> KeysOf(const WorkerOptions& options) {
  const core::Keyring keyring = Must(core::Settings::Resolve(options)).keyring;
  return {keyring.keys().begin(), keyring.keys().end()};
}

std::string Complaint(const WorkerOptions& options) {
  return Worker::Create(options).status().ToString();
}

TEST(Keyring, AFileWorksHoweverItWasSaved) {
  const std::vector<core::Key> expected = KeysOf({.secret = kOldSecret});
  ASSERT_EQ(expected.size(), 1);
  for (const auto& [before, after] : std::vector<std::pair<const char*, const char*>>{
           {"", ""},
           {"", "\n"},
           {"", "\r\n"},
           {"\xef\xbb\xbf", "\r\n\r\n"},
           {"\n\t", " \n"},
           {"# Changed by the platform team, as it is each quarter\n", "\n"}}) {
    EXPECT_EQ(KeysOf({.secret_file = SecretFile(absl::StrCat(before, kOldSecret, after)).path()}),
              expected);
  }
}

TEST(Keyring, ABadOneIsRefusedWithARemedyAndIsNotShown) {
  const std::string almost = std::string(kOldSecret).substr(1);
  for (const std::string& bad :
       {almost, absl::StrCat(kOldSecret, " ", kNewSecret), absl::StrCat("${", kOldSecret, "}"),
        std::string("/proc/self/../self/../self/../self/status"),
        absl::StrCat(kOldSecret, ",", almost),
        absl::StrCat(kOldSecret, ",", kOldSecret, ",", kOldSecret),
        absl::StrCat("\xff\xfe", kOldSecret), absl::StrCat(kOldSecret, std::string(5000, 'x'))}) {
    for (const std::string& complaint :
         {Complaint({.secret = bad}), Complaint({.secret_file = SecretFile(bad).path()})}) {
      EXPECT_CONTAINS(complaint, "openssl rand -hex 32");
      EXPECT_EQ(complaint.find(almost), std::string::npos);
    }
  }
  EXPECT_EQ(Complaint({.secret_file = kOldSecret}).find(kOldSecret), std::string::npos);
  EXPECT_CONTAINS(Complaint({.secret_file = kOldSecret}), "cannot open");
  EXPECT_CONTAINS(Complaint({.secret_file = "/dev/urandom"}), "regular file");
  EXPECT_CONTAINS(Complaint({.secret = kOldSecret, .secret_file = "/"}), "both set");
  EXPECT_CONTAINS(Complaint({.encryption = Encryption::kRequire}), "needs TOWLINE_SECRET");
}

TEST(Keyring, ABlankVariableFailsButABlankOptionLeavesItToTheVariable) {
  Child child([](const Line&) {
    setenv("TOWLINE_SECRET", "", 1);  // NOLINT(*-mt-unsafe)
    EXPECT_CONTAINS(Complaint({}), "TOWLINE_SECRET: the secret is empty");
    setenv("TOWLINE_SECRET", kOldSecret, 1);  // NOLINT(*-mt-unsafe)
    EXPECT_EQ(KeysOf({.secret = ""}), KeysOf({.secret = kOldSecret}));
    EXPECT_NE(KeysOf({.secret_file = SecretFile(kNewSecret).path()}), KeysOf({}));
  });
  EXPECT_EQ(child.Join(), "exit 0");
}

TEST(Keyring, AHostThatForbidsTheCipherIsNamedAtTheStart) {
  const SecretFile configuration(
      "openssl_conf=a\n[a]\nssl_conf=b\n[b]\nsystem_default=c\n[c]\nCipherString=DEFAULT@SECLEVEL="
      "4\n");
  ASSERT_OK(core::StartCryptography());
  Child child([&](const Line&) {
    OPENSSL_init_ssl(0, nullptr);
    ASSERT_EQ(CONF_modules_load_file(configuration.path().c_str(), nullptr, 0), 1);
    EXPECT_CONTAINS(Complaint({.transports = "tcp", .secret = kOldSecret}), "rules out TLS");
  });
  EXPECT_EQ(child.Join(), "exit 0");
}

TEST(Keyring, NoReportHasIt) {
  Testbed bed("tcp");
  bed.Quieten();
  const WorkerOptions options{.log = LogLevel::kDebug, .secret = kOldSecret};
  Worker& worker = bed.AddWorker(options);
  const Testbed::Link link = bed.Connect(worker, bed.AddWorker(options));
  std::string all = bed.log() + worker.Snapshot() + worker.Snapshot(SnapshotFormat::kJson);
  for (const HostInfo::Setting& setting :
       Must(InspectHost({.transports = "shm", .secret = kOldSecret})).settings) {
    absl::StrAppend(&all, setting.variable, "=", setting.value, "\n");
  }
  EXPECT_CONTAINS(all, "TOWLINE_SECRET=one is set");
  EXPECT_CONTAINS(all, "encrypted=true");
  EXPECT_EQ(all.find(std::string(kOldSecret).substr(0, 8)), std::string::npos);
}

}  // namespace
}  // namespace towline::test
