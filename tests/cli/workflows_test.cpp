// End-to-end tests of the README workflows, with the directory layouts and mistakes typical of a new user.
#include "data/data_files.hpp"
#include "runtime/model_files.hpp"
#include "support/resume_fixture.hpp"
#include "train/train_config.hpp"

namespace kiln::test {

TEST_CASE("data discovery skips images and PDFs and run directories so a run inside --data resumes") {
  const ResumeFixture fixture;
  fixture.write_contents("notes/My Notes/a.md", fixture.read_contents("text.txt"));
  fixture.write_contents("notes/photo.JPG", std::string("\xff\xd8\0\0", 4));
  fixture.write_contents("notes/scan.pdf", "%PDF-1.4");
  const std::string train = "cd notes; kiln train --device cpu --model ../small.json --schedule constant --data . ";
  const std::string log_text = fixture.run_checked(train + "--steps 1").err;
  CHECK_CONTAINS(log_text, "skipping non-text files: ./photo.JPG and 1 more");
  CHECK_CONTAINS(log_text, "756 training tokens");
  CHECK_CONTAINS(fixture.run_checked(train + "--steps 2 --resume").err, "resuming after step 1");
  CHECK(fixture.run_train("--data notes/photo.JPG").exit_code == 2);
}

TEST_CASE("tokenize never overwrites an input file and train rejects a mix of shards and text") {
  const CliFixture fixture;
  const std::string text = fixture.read_contents("text.txt");
  fixture.write_contents("notes/a.txt", text);
  const std::string tokenize = "kiln tokenize notes/ --tokenizer bytes --overwrite --out ";
  CHECK_CONTAINS(fixture.run_shell(tokenize + "./notes/a.txt").err, "is an input file and would be overwritten");
  CHECK(fixture.read_contents("notes/a.txt") == text);
  REQUIRE(fixture.run_shell(tokenize + "notes/all.bin").exit_code == 0);
  CHECK_CONTAINS(fixture.run_shell("kiln train --data 'not*'").err, "both token shards (all.bin) and text (a.txt)");
}

TEST_CASE("symlinked directories are read once even with cycles") {
  const ResumeFixture fixture;
  fixture.run_checked(
      "mkdir notes other; cp text.txt notes; cp text.txt other; cd notes; ln -s ../other a; ln -s ../other b");
  fixture.run_checked("ln -s ../notes other/back; ln -s nowhere notes/broken; ln -s .. notes/up");
  CHECK(fixture.run_json("kiln tokenize notes --tokenizer bytes --out all.bin")["documents"] == 2);
}

TEST_CASE("a run resumes when --out is its data directory") {
  const ResumeFixture fixture;
  fixture.run_checked("mkdir notes; cp text.txt notes");
  const std::string train = "kiln train --device cpu --model small.json --data notes/ --out notes --schedule constant ";
  fixture.run_checked(train + "--warmup 0 --steps 1 --tensorboard");
  CHECK(fixture.run_json(train + "--steps 2 --resume")["steps"] == 2);
}

TEST_CASE("train rejects an --out subdirectory that contains input data") {
  const ResumeFixture fixture;
  fixture.run_checked("mkdir -p notes/empty notes/subdir/deep; ln -s notes link");
  fixture.run_checked("cp text.txt notes; cp text.txt notes/subdir/deep");
  const std::string train = "kiln train --device cpu --model small.json --steps 1 ";
  for (const char* data : {"--data notes/", "--data 'not*'", "--data text.txt --val link"}) {
    const auto result = fixture.run_shell(train + "--out notes/subdir " + data);
    CHECK(result.exit_code == 2);
    CHECK_CONTAINS(result.err, "subdir/deep/text.txt, which a resumed run would skip");
  }
  fixture.run_checked(train + "--data notes --out notes/empty");
  fixture.run_checked(train + "--data notes --out notes/empty --overwrite");
  fixture.run_checked(train + "--data notes/subdir/deep --out notes/subdir");
}

TEST_CASE("glob patterns and directories skip the same files including kiln reports") {
  for (const std::string data : {"notes", "'notes/*'"}) {
    const ResumeFixture fixture;
    fixture.write_contents("notes/a.html", fixture.read_contents("text.txt"));
    fixture.write_contents("notes/scan.pdf", "%PDF-1.4");
    const std::string train =
        "kiln train --device cpu --model small.json --schedule constant --out notes --data " + data;
    CHECK_CONTAINS(fixture.run_checked(train + " --warmup 0 --steps 1").err, "756 training tokens");
    fixture.run_checked("kiln report notes --out notes/curves.html");
    CHECK(fixture.run_json(train + " --steps 2 --resume")["steps"] == 2);
  }
}

TEST_CASE("** in a glob pattern matches any number of directories") {
  const ResumeFixture fixture;
  for (const char* name : {"top.txt", "a/mid.txt", "a/b/deep.txt", "a/b/other.md", ".hidden/x.txt", "z/a/last.txt"})
    fixture.write_contents(fs::path("tree") / name, name);
  fixture.run_checked(kTrainCommand + std::string("--steps 1 --out tree/a/run && ln -s .. tree/a/b/loop"));
  const auto expand_pattern = [&](const char* pattern) {
    std::string names;
    for (const fs::path& file : expand_paths({fixture.get_path() / pattern})) names += file.stem().string() + ' ';
    return names;
  };
  CHECK(expand_pattern("tree/**/*.txt") == "deep mid top last ");
  CHECK(expand_pattern("t*/**/a/*.txt") == "mid last ");
  CHECK(expand_pattern("**/a/**/*.md") == "other ");
  CHECK(expand_pattern("tree/a/**") == "deep other mid ");
  CHECK_CONTAINS(expect_invalid_input([&] { expand_pattern("tree/**/*.json"); }), "matches no file");
  CHECK_CONTAINS(fixture.run_checked("cd tree; kiln tokenize '**/*.txt' --tokenizer bytes --out ../all.bin").out,
                 "4 documents");
}

TEST_CASE("JSON Lines from a pipe and from a file produce identical tokens") {
  const ResumeFixture fixture;
  fixture.write_contents("pairs.jsonl",
                         "\xEF\xBB\xBF{\"prompt\": \"2+2=\", \"completion\": \"4\"}\r\n{\"text\": \"clay\"}\r\n");
  fixture.run_checked("kiln tokenize pairs.jsonl --tokenizer bytes --out file.bin");
  const std::string pipe_command = "cat pairs.jsonl | kiln tokenize /dev/stdin --tokenizer bytes --out piped.bin";
  fixture.run_checked(pipe_command);
  CHECK((fixture.read_contents("piped.bin") == fixture.read_contents("file.bin")));
  CHECK_CONTAINS(fixture.run_checked(pipe_command + " --data-format text").out, "1 document");
}

TEST_CASE("report overwrites an existing file only if it is a report") {
  const ResumeFixture fixture;
  fixture.train_baseline("--steps 2");
  fixture.run_checked("kiln report baseline && kiln report baseline");
  CHECK_CONTAINS(fixture.run_shell("kiln report baseline --out baseline/metrics.jsonl").err,
                 "exists and is not a kiln report");
  CHECK(fixture.read_metrics_lines("baseline").size() == 2);
}

TEST_CASE("a value after = can be empty or an option name") {
  const ResumeFixture fixture;
  fixture.train_baseline("--steps 2");
  const std::string generate = "kiln generate --device cpu --model baseline --tokens 3 ";
  CHECK(fixture.run_checked(generate + "--prompt= --json").out.starts_with('{'));
  CHECK(fixture.run_checked(generate + "--prompt=--json").out.starts_with("--json"));
  CHECK(fixture.run_checked(generate + "--prompt '-- a ='").out.starts_with("-- a ="));
}

TEST_CASE("an unfinished run resolves to its latest checkpoint instead of a stale final model") {
  const ResumeFixture fixture;
  const auto get_weights_directory = [&](const char* name) {
    return open_model(fixture.get_path() / name).directory.lexically_relative(fixture.get_path());
  };
  fixture.run_checked(kTrainCommand + std::string("--schedule constant --steps 2 --checkpoint-every 1 --out run"));
  CHECK(get_weights_directory("run") == "run/model");
  fixture.run_checked(kResumeCommand + std::string("--steps 1e6 --keep-checkpoints 1000 & for i in $(seq 1200); do ") +
                      "test -d run/checkpoints/step-4 && break; sleep 0.05; done; kill -KILL $!; wait; true");
  const fs::path latest_checkpoint = get_weights_directory("run");
  CHECK(latest_checkpoint.parent_path() == "run/checkpoints");
  CHECK(fixture.list_checkpoints("run").ends_with(latest_checkpoint.filename().string()));
  CHECK_CONTAINS(fixture.run_checked("kiln generate --device cpu --model run --tokens 1").err, "run has not finished");
  fixture.run_checked("rm -r run/model");
  CHECK(get_weights_directory("run") == latest_checkpoint);
}

TEST_CASE("a --val file that --data also matches is excluded from training") {
  const ResumeFixture fixture;
  fixture.write_contents("notes/a.txt", fixture.read_contents("text.txt"));
  fixture.write_contents("notes/val.txt", "clay and glaze");
  const std::string train = "kiln train --device cpu --model small.json --steps 1 ";
  for (const char* data : {"notes", "notes/*", "'notes/*.txt'"}) {
    const std::string log_text = fixture.run_checked(train + "--val ./notes/val.txt --data " + data).err;
    CHECK_CONTAINS(log_text, "excluding --val files from the training data: notes/val.txt");
    CHECK_CONTAINS(log_text, "840 training tokens");
  }
  CHECK_CONTAINS(fixture.run_checked(train + "--val notes --data notes/a.txt").err, "--val includes all of --data");
}

TEST_CASE("tokenize leaves no output files after SIGTERM") {
  const CliFixture fixture;
  const auto result = fixture.run_shell(
      "mkdir out; mkfifo pipe; kiln tokenize pipe --tokenizer bytes --out out/a.bin & "
      "{ cat text.txt; kill $!; } >pipe; wait $!");
  CHECK(result.exit_code == 1);
  CHECK_CONTAINS(result.err, "interrupted; no output was written");
  CHECK(fs::is_empty(fixture.get_path() / "out"));
}

TEST_CASE("train never overwrites files that kiln did not create") {
  const ResumeFixture fixture;
  for (const char* name : {"model/net.py", "run.json", "samples.jsonl", "metrics.jsonl", "checkpoints/step-5/x.pt"}) {
    fixture.run_checked("rm -rf custom");
    const fs::path file = fs::path("custom") / name;
    fixture.write_contents(file, "{}");
    for (const char* option : {"", "--overwrite", "--resume"})
      CHECK_CONTAINS(fixture.run_train(fmt::format("--steps 1 --out custom {}", option)).err,
                     "not written by a kiln run");
    CHECK(fixture.read_contents(file) == "{}");
  }
}

TEST_CASE("--overwrite deletes the old weights and preserves user files in the model directory") {
  const ResumeFixture fixture;
  fixture.run_checked(kTrainCommand + std::string("--steps 1 --out run; echo notes >run/model/README.md"));
  fixture.run_checked(kResumeCommand);
  CHECK(fixture.run_train("--out run --overwrite --steps 99 --lr 100 --weight-decay 100 --warmup 0").exit_code == 1);
  CHECK(fixture.run_checked("ls -A run/model").out == "README.md\n");
  fixture.run_checked(kTrainCommand +
                      std::string("--steps 1 --out run --overwrite && kiln generate --model run --tokens 1"));
  CHECK(fixture.read_contents("run/model/README.md") == "notes\n");
}

TEST_CASE("--overwrite never deletes inputs of the new run or symlink targets") {
  const ResumeFixture fixture;
  const std::string diverging_options = "--out run --overwrite --steps 99 --lr 100 --weight-decay 100 --warmup 0 ";
  fixture.run_checked(kTrainCommand + std::string("--steps 1 --out run"));
  const std::string weights = fixture.read_contents("run/model/model.safetensors");
  CHECK_CONTAINS(fixture.run_train(diverging_options + "--model run/checkpoints/step-1").err,
                 "would delete run/checkpoints/step-1");
  CHECK(fixture.list_checkpoints("run") == "step-1");
  for (const char* source :
       {"--model run", "--model run/model/config.json", "--tokenizer run", "--tokenizer run/model"}) {
    CHECK_CONTAINS(fixture.run_train(diverging_options + source).err, "diverged");
    CHECK((fixture.read_contents("run/model/model.safetensors") == weights));
  }
  fixture.run_checked("mv run/model saved");
  for (const char* source : {"", "--model saved"}) {
    fixture.run_checked(fmt::format("rm -rf run/model; ln -s ../saved run/model; {} --steps 2 --out run --overwrite {}",
                                    kTrainCommand, source));
    CHECK((fixture.read_contents("saved/model.safetensors") == weights));
    CHECK((fixture.read_contents("run/model/model.safetensors") != weights));
  }
}

TEST_CASE("fine-tuning on a short text reduces the batch size and a resume preserves it") {
  const ResumeFixture fixture;
  fixture.run_checked(kTrainCommand +
                      std::string("--steps 1 --out base; for i in $(seq 9); do cat text.txt; done >long.txt"));
  const std::string fine_tune_command = "kiln train --device cpu --model base --data text.txt --val long.txt ";
  // 840 tokens yield 51 sequences, so 16 steps per epoch give a batch size of 3.
  CHECK(fixture.run_json(fine_tune_command + "--out baseline --checkpoint-every 9 --keep-checkpoints 9")["steps"] ==
        51);
  CHECK(fixture.read_metrics_lines("baseline").front()["batch"] == 3);
  fixture.run_checked(
      "mkdir -p run/checkpoints; cp baseline/*.json* run; cp -r baseline/checkpoints/step-45 run/checkpoints");
  fixture.run_checked(kResumeCommand);
  fixture.check_bitwise_identical();
  fixture.run_checked(fine_tune_command + "--out explicit --batch 16 --steps 1");
  CHECK(fixture.read_metrics_lines("explicit").front()["batch"] == 16);
}

TEST_CASE("SIGINT prints resume instructions and --resume without --out selects the latest run") {
  const ResumeFixture fixture;
  fixture.run_checked(kTrainCommand + std::string("--steps 1"));
  const auto interrupted_result = fixture.run_shell(std::string("ln -s runs/notes run; ") + kTrainCommand +
                                                    "--steps 1e6 --schedule constant --out runs/notes" +
                                                    kWaitForFirstStep + "kill -INT $!; wait $!");
  CHECK_CONTAINS(interrupted_result.err, "Ctrl-C again quits without saving");
  CHECK_CONTAINS(interrupted_result.err, "continue with --resume --out runs/notes");
  CHECK(fixture.run_json("kiln plan --resume")["micro_batch"] == 4);
  const std::string resume =
      fmt::format("kiln train --resume --steps {}", fixture.read_metrics_lines("run").size() + 1);
  CHECK(fixture.run_json(resume)["model"] == "runs/notes/model");
  CHECK_CONTAINS(fixture.run_checked(resume).err, "the run is complete");

  fs::remove_all(fixture.get_path() / "runs/notes/model");
  CHECK_CONTAINS(fixture.run_shell("kiln generate --model runs/notes").err,
                 "runs/notes has not finished; using its latest checkpoint");
}

TEST_CASE("a multi-rank resume does not inherit the saved GPU index") {
  const SavedRun saved{{.options = {{"device", {"cuda:1"}}}}};
  CHECK(get_inherited_options(saved, {}, 1).at("device").front() == "cuda:1");
  CHECK(get_inherited_options(saved, {}, 8).at("device").front() == "cuda");
}

TEST_CASE("a kernel override compiles by file path and checking it requires a GPU") {
  const ResumeFixture fixture;
  fixture.run_checked("kiln kernels export custom; echo '// edited' >>custom/optimizer/cast.cu");
  const Json report =
      fixture.run_json("kiln kernels compile custom/optimizer/cast.cu --kernels custom --model tiny --arch sm_80");
  CHECK(report["kernels"][0]["source"] == "optimizer/cast.cu");
  const auto result = fixture.run_shell("KILN_CUDA_PATH=/nowhere kiln kernels check norm --kernels custom");
  CHECK(result.exit_code == 2);
  CHECK_CONTAINS(result.err, "needs a GPU");
  CHECK(fixture.run_shell("KILN_CUDA_PATH=/nowhere KILN_KERNELS=custom kiln kernels check norm").exit_code == 2);
}

}  // namespace kiln::test
