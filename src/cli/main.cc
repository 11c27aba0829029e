#include "cli/commands.h"

int main(int argc, char** argv) {
  using namespace gpuslice::cli;
  return run_program("gpuslice", "Gives a job an enforced slice of an NVIDIA GPU.", argc, argv,
                     [](Parser& program) {
                       add_run_command(program);
                       add_batch_command(program);
                       add_rank_commands(program);
                       add_ls_command(program);
                       add_top_command(program);
                       add_logs_command(program);
                       add_usage_command(program);
                       add_metrics_command(program);
                       add_set_command(program);
                       add_stop_command(program);
                       add_suspend_command(program);
                       add_resume_command(program);
                       add_ready_command(program);
                       add_drain_commands(program);
                       add_mps_command(program);
                       add_selftest_command(program);
                       add_doctor_command(program);
                       add_setup_command(program);
                     });
}
