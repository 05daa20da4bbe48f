#include "cli/program_fixture.hpp"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include "checkpoint/json.hpp"

namespace billfish::testing {

std::map<std::string, std::string> Outcome::json() const {
  std::map<std::string, std::string> values;
  checkpoint::visit_json(out, "standard output",
                         [&](checkpoint::JsonPath keys, const checkpoint::JsonValue& value) {
                           std::string path;
                           for (const std::string& key : keys)
                             path.append(path.empty() ? "" : ".").append(key);
                           values[path] = value.describe();
                         });
  return values;
}

Outcome Program::billfish(std::vector<std::string> arguments, const std::string& script) const {
  arguments.insert(arguments.begin(), BILLFISH_PROGRAM);
  if (!script.empty()) arguments.insert(arguments.begin(), {"/bin/sh", "-c", script, "sh"});
  std::vector<char*> argv(arguments.size() + 1);
  for (size_t index = 0; index < arguments.size(); ++index) argv[index] = arguments[index].data();

  const Scratch streams;
  const std::filesystem::path out = streams / "out";
  const std::filesystem::path err = streams / "err";
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, out.c_str(), O_WRONLY | O_CREAT, 0600);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, err.c_str(), O_WRONLY | O_CREAT, 0600);
  posix_spawn_file_actions_addchdir_np(&actions, scratch_.path().c_str());
  pid_t child = 0;
  const int error = posix_spawn(&child, argv[0], &actions, nullptr, argv.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  int status = 0;
  if (error != 0 || waitpid(child, &status, 0) != child) return {.err = "the program did not start"};
  return {WIFEXITED(status) ? WEXITSTATUS(status) : -1, read_file(out), read_file(err)};
}

::testing::AssertionResult ends_with_code(const Outcome& outcome, int code,
                                          std::initializer_list<std::string_view> message_parts) {
  if (outcome.code == code) return mentions(outcome.err, message_parts);
  return ::testing::AssertionFailure() << "exit code " << outcome.code << ": " << outcome.err << outcome.out;
}

}  // namespace billfish::testing
