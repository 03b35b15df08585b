#include "checkpoint/checkpoint_transaction.h"

#include <format>
#include <thread>

#include "checkpoint/directory.h"
#include "chunktide/checkpoint.h"
#include "support/status.h"

namespace chunktide {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::UnorderedElementsAre;
namespace fs = std::filesystem;

// The weights file contains `name`.
void SaveCheckpoint(const fs::path& directory, const std::string& name, int keep_count = 0) {
  Manifest manifest;
  for (const Section section : kSections) {
    manifest.files[GetSectionFileName(section, 0)] = {Bytes(5), {1}};
  }
  const auto transaction = OrThrow(CheckpointTransaction::Begin(directory, name));
  OrThrow(WriteFile(transaction->path() / GetSectionFileName(Section::kWeights, 0), name));
  OrThrow(transaction->Commit(manifest, keep_count));
}

size_t CountEntries(const TempDirectory& directory) {
  return OrThrow(ListDirectory(directory.path())).size();
}

TEST(CheckpointTransaction, NewestIsLastSavedAndOnlyCheckpointsAreDeleted) {
  const TempDirectory directory;
  fs::create_directory(directory / "notes");
  for (const char* name : {"b", "c", "a", "c"}) SaveCheckpoint(directory.path(), name);
  EXPECT_THAT(ListCheckpoints(directory.path()), ElementsAre("c", "a", "b"));

  ASSERT_OK(WriteFile(directory / "b" / Manifest::kFileName,
                      R"({"format": "chunktide checkpoint", "version": 2})"));
  SaveCheckpoint(directory.path(), "d", /*keep_count=*/2);
  EXPECT_THAT(ListCheckpoints(directory.path()), UnorderedElementsAre("d", "c", "b"));
  EXPECT_ERROR(SaveCheckpoint(directory.path(), "notes"), "is not a checkpoint");
  EXPECT_ERROR(SaveCheckpoint(directory.path(), "../d"), "may not have a slash");
  EXPECT_TRUE(fs::exists(directory / "notes"));
}

TEST(CheckpointTransaction, CrashBetweenRenamesOfReplacementKeepsOldCheckpoint) {
  const TempDirectory directory;
  SaveCheckpoint(directory.path(), "best");
  for (const char* name : {".draft", ".draft-0123", ".trash-0123"}) {
    fs::copy(directory / "best", directory / name);
  }
  fs::rename(directory / "best", directory / ".replaced-best");

  EXPECT_THAT(ListCheckpoints(directory.path()), ElementsAre("best"));
  EXPECT_EQ(
      OrThrow(ReadManifest(OrThrow(FindCheckpoint(directory.path(), "best")))).sequence_number, 1);
  SaveCheckpoint(directory.path(), "next");
  EXPECT_THAT(ListCheckpoints(directory.path()), ElementsAre("next", "best"));
  EXPECT_EQ(CountEntries(directory), 2);
}

TEST(CheckpointTransaction, UncommittedSaveHasNoEffectAndItsPathIsNotReused) {
  const TempDirectory directory;
  SaveCheckpoint(directory.path(), "a");
  const fs::path first_path = OrThrow(CheckpointTransaction::Begin(directory.path(), "a"))->path();
  EXPECT_NE(OrThrow(CheckpointTransaction::Begin(directory.path(), "a"))->path(), first_path);
  EXPECT_THAT(OrThrow(ListDirectory(directory.path())), ElementsAre(directory / "a"));
}

// flock excludes descriptors, so threads contend for it as processes do.
TEST(CheckpointTransaction, ConcurrentSavesAllCommitTheirOwnFiles) {
  const TempDirectory directory;
  constexpr int kSaveCount = 10;
  std::vector<std::jthread> threads;
  for (const char* prefix : {"a", "b", "c"}) {
    threads.emplace_back([&, prefix] {
      for (int i = 0; i < kSaveCount; ++i) {
        SaveCheckpoint(directory.path(), std::format("{}{}", prefix, i));
      }
    });
  }
  threads.clear();

  int64_t expected_sequence = int64_t{3} * kSaveCount;
  for (const CheckpointEntry& entry : OrThrow(ScanCheckpoints(directory.path()))) {
    EXPECT_EQ(entry.sequence_number, expected_sequence--);
    EXPECT_EQ(OrThrow(ReadFile(entry.path / GetSectionFileName(Section::kWeights, 0), KiB(1))),
              entry.name);
  }
  EXPECT_EQ(expected_sequence, 0);
}

TEST(CheckpointTransaction, SymbolicLinkDoesNotDisplaceCheckpoint) {
  const TempDirectory directory;
  SaveCheckpoint(directory.path(), "a");
  SaveCheckpoint(directory.path(), "b");
  fs::create_directory_symlink("b", directory / "best");
  SaveCheckpoint(directory.path(), "c", /*keep_count=*/3);
  EXPECT_THAT(ListCheckpoints(directory.path()), ElementsAre("c", "b", "best", "a"));
}

// A symbolic link to itself makes every access fail, even for root.
TEST(ListCheckpoints, ReportsIoErrorAtEveryLevel) {
  for (const char* name : {"all", "all/b", "all/b/manifest.json"}) {
    const TempDirectory root;
    SaveCheckpoint(root / "all", "a");
    SaveCheckpoint(root / "all", "b");
    fs::remove_all(root / name);
    fs::create_symlink(root / name, root / name);
    EXPECT_ERROR(ListCheckpoints(root / "all"), "Too many levels of symbolic links");
    EXPECT_THROW(SaveCheckpoint(root / "all", "c", /*keep_count=*/1), Error);
    std::error_code error;
    EXPECT_EQ(fs::exists(root / "all/a", error), std::string_view(name) != "all");
  }
}

TEST(ListCheckpoints, IsEmptyOnlyForDirectoryThatIsAbsentOrEmpty) {
  const TempDirectory root;
  EXPECT_THAT(ListCheckpoints(root / "absent"), IsEmpty());
  EXPECT_ERROR(OrThrow(FindCheckpoint(root / "absent", "")), "the directory does not exist");
  ASSERT_OK(WriteFile(root / "file", ""));
  EXPECT_ERROR(ListCheckpoints(root / "file"), "Not a directory");
  fs::create_directory_symlink(root / "unmounted", root / "link");
  EXPECT_ERROR(ListCheckpoints(root / "link/checkpoints"), "symbolic link");

  SaveCheckpoint(root.path(), "a");
  fs::remove(root / "a" / GetSectionFileName(Section::kWeights, 0));
  EXPECT_THAT(ListCheckpoints(root.path()), ElementsAre("a"));
}

}  // namespace
}  // namespace chunktide
