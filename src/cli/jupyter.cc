#include "cli/jupyter.h"

#include <memory>

#include "base/files.h"
#include "base/installation.h"
#include "base/spawn.h"
#include "base/text.h"
#include "cli/slice_options.h"
#include "protocol/json.h"
#include "ui/remark.h"

namespace gpuslice::cli {
namespace {

constexpr const char* kRefuseEveryCell = R"(
def _refuse_every_cell():
    import os
    from IPython.core.error import InputRejected

    class NoSlice(InputRejected):
        def _render_traceback_(self):
            return [str(self)]

    class Refuser:
        def visit(self, cell):
            raise NoSlice(os.environ["GPUSLICE_REFUSAL"])

    get_ipython().ast_transformers.append(Refuser())

_refuse_every_cell()
)";

struct KernelOptions {
  Demand demand;
  std::optional<std::string> name;
  std::optional<std::string> python;
  std::optional<std::string> prefix;
  bool removes = false;
};

// Where jupyter_core looks.
std::string kernels_directory(const KernelOptions& options) {
  if (options.prefix) return absolute_path(*options.prefix) + "/share/jupyter/kernels";
  if (const auto data = variable("JUPYTER_DATA_DIR")) return *data + "/kernels";
  if (const auto data = variable("XDG_DATA_HOME")) return *data + "/jupyter/kernels";
  if (const auto home = variable("HOME")) return *home + "/.local/share/jupyter/kernels";
  throw Error(Code::kInvalid, "HOME is not set", "name a place with --prefix");
}

// Jupyter takes a kernel's name in any case, and looks for it in lower case.
std::string kernel_name(const KernelOptions& options) {
  const std::string name = lower_case(options.name.value_or("gpuslice"));
  if (name.starts_with('.') ||
      name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789._-") != std::string::npos) {
    throw Error(Code::kInvalid, fmt::format("'{}' cannot be the name of a kernel", name),
                "use letters, digits, '.', '_' and '-'");
  }
  return name;
}

// Links are not followed, since a virtual environment's Python is one.
std::string python_with_ipykernel(const KernelOptions& options) {
  const std::string wanted = options.python.value_or("python3");
  const std::optional<std::string> python =
      wanted.find('/') != std::string::npos ? absolute_path(wanted)
                                            : find_program(wanted, variable("PATH").value_or(""));
  if (!python)
    throw Error(Code::kNotFound, fmt::format("there is no {} on PATH", wanted),
                "name one with --python");
  const Command probe{
      {*python, "-c", "import importlib.util as u, sys; sys.exit(not u.find_spec('ipykernel'))"},
      Environment::current()};
  if (run(probe, Deadline(1min)).status != 0) {
    throw Error(Code::kNotFound, fmt::format("{} has no ipykernel", *python),
                "install that with pip, or name the notebook's Python with --python");
  }
  return *python;
}

std::string kernel_spec(const KernelOptions& options, std::vector<std::string> slice_options) {
  std::erase_if(slice_options, [](const std::string& option) {
    return option.starts_with("--name=") || option.starts_with("--python=") ||
           option.starts_with("--prefix=");
  });
  std::vector<std::string> command{installed_program("gpuslice"), "run", "--kernel"};
  command.insert(command.end(), slice_options.begin(), slice_options.end());
  command.insert(command.end(), {"--", python_with_ipykernel(options), "-m", "ipykernel_launcher",
                                 "-f", "{connection_file}"});
  for (std::string& word : command) word = protocol::json_string(word);
  const std::string title =
      fmt::format("Python ({}: {})", kernel_name(options), describe(options.demand));
  return fmt::format(R"({{
  "argv": [{}],
  "display_name": {},
  "language": "python",
  "metadata": {{"debugger": true, "gpuslice": {{"version": 1}}}}
}}
)",
                     join(command, ", "), protocol::json_string(title));
}

int set_up_kernel(const KernelOptions& options, const std::vector<std::string>& given) {
  const std::string name = kernel_name(options);
  const std::string directory = fmt::format("{}/{}", kernels_directory(options), name);
  const std::string file = directory + "/kernel.json";
  const std::optional<std::string> present = read_file(file);
  if (present && present->find(R"("gpuslice": {)") == std::string::npos) {
    throw Error(Code::kExists, fmt::format("the kernel in {} is not one of gpuslice's", directory),
                "choose another --name");
  }
  if (options.removes) {
    if (present && unlink(file.c_str()) != 0) throw_errno("remove", file);
    if (present) rmdir(directory.c_str());
    remark(fmt::format("{} {}", present ? "Removed" : "There is no kernel in", directory),
           STDOUT_FILENO);
    return 0;
  }
  validate(options.demand);
  const std::string spec = kernel_spec(options, given);
  make_directory(directory, 0755);
  replace_file(file, spec, 0644);
  remark(fmt::format("Installed the kernel '{}', with {}, in {}", name, describe(options.demand),
                     directory),
         STDOUT_FILENO);
  return 0;
}

}  // namespace

void add_setup_jupyter(Parser& setup) {
  const auto options = std::make_shared<KernelOptions>();
  Parser command = setup.subcommand("jupyter", "Install a Jupyter kernel that runs in a slice");
  add_demand_options(command, options->demand);
  command.option("--name", "NAME", options->name, "The kernel's name (default gpuslice)");
  command.option("--python", "FILE", options->python, "The Python that it runs (default python3)");
  command.option("--prefix", "DIR", options->prefix,
                 "Install it for everybody, as under /usr/local");
  command.flag("--remove", options->removes, "Remove the kernel instead");
  command.action([options, command] { return set_up_kernel(*options, command.given_options()); });
}

void become_refused_kernel(std::vector<std::string> command, const Error& refusal) {
  // A kernel cannot queue. Other advice is for whoever installed it.
  const std::string& next_step = refusal.next_step();
  const std::string advice =
      next_step.find("--wait") != std::string::npos ? "Restart the kernel when there is room"
      : next_step.empty()                           ? "Restart the kernel to try again"
                          : fmt::format("Before you restart the kernel, {}", next_step);
  const std::string message = printable(
      fmt::format("gpuslice: this kernel has no slice: {}. {}.", refusal.cause(), advice));
  remark(message);
  if (setenv("GPUSLICE_REFUSAL", message.c_str(), 1) != 0 ||
      setenv("CUDA_VISIBLE_DEVICES", "", 1) != 0)
    return;
  command.insert(command.end(), {"-c", kRefuseEveryCell});
  execvp(command.front().c_str(), exec_array(command).data());
}

}  // namespace gpuslice::cli
