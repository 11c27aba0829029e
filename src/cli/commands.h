// Each adds one subcommand of `gpuslice`.
#pragma once

#include "ui/parser.h"

namespace gpuslice::cli {

void add_run_command(Parser& program);
void add_batch_command(Parser& program);
void add_rank_commands(Parser& program);
void add_ls_command(Parser& program);
void add_top_command(Parser& program);
void add_metrics_command(Parser& program);
void add_set_command(Parser& program);
void add_stop_command(Parser& program);
void add_logs_command(Parser& program);
void add_usage_command(Parser& program);
void add_drain_commands(Parser& program);
void add_suspend_command(Parser& program);
void add_resume_command(Parser& program);
void add_ready_command(Parser& program);
void add_mps_command(Parser& program);
void add_selftest_command(Parser& program);
void add_doctor_command(Parser& program);
void add_setup_command(Parser& program);
void add_container_commands(Parser& program, Parser& setup);

}  // namespace gpuslice::cli
