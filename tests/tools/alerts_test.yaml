# For `promtool test rules`. Each alert is silent at first, and then fires for one of its series.
rule_files: [../../deploy/monitoring/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{instance="n1", job="gpuslice"}', values: 1 0x10}
      - {series: 'up{instance="n1", job="node"}', values: 0x10}
    alert_rule_test:
      - {alertname: GpusliceDown, eval_time: 4m}
      - alertname: GpusliceDown
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, instance: n1, job: gpuslice}
            exp_annotations:
              summary: The exporter or the agent on n1 does not answer

  - interval: 1m
    input_series:
      - {series: 'gpuslice_gpu_healthy{instance="n1", gpu="0"}', values: 1x10}
      - {series: 'gpuslice_gpu_healthy{instance="n1", gpu="1"}', values: 0x10}
      - {series: 'gpuslice_gpu_healthy{instance="n1", gpu="2"}', values: 0x10}
      - {series: 'gpuslice_gpu_drained{instance="n1", gpu="1"}', values: 0x10}
      - {series: 'gpuslice_gpu_drained{instance="n1", gpu="2"}', values: 1x10}
    alert_rule_test:
      - {alertname: GpusliceGpuUnhealthy, eval_time: 4m}
      - alertname: GpusliceGpuUnhealthy
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, instance: n1, gpu: "1"}
            exp_annotations:
              summary: GPU 1 on n1 has a fault; gpuslice ls says which

  - interval: 1m
    input_series:
      - {series: 'gpuslice_gpus_missing{instance="n1"}', values: 0x10 2x10}
    alert_rule_test:
      - {alertname: GpusliceGpuMissing, eval_time: 10m}
      - alertname: GpusliceGpuMissing
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: critical, instance: n1}
            exp_annotations:
              summary: 2 GPU(s) on n1 have not answered since the agent started

  - interval: 1m
    input_series:
      - {series: 'gpuslice_gpu_mps_running{instance="n1", gpu="0"}', values: 1x20}
      - {series: 'gpuslice_gpu_mps_running{instance="n1", gpu="1"}', values: 0x20}
    alert_rule_test:
      - {alertname: GpusliceMpsDown, eval_time: 9m}
      - alertname: GpusliceMpsDown
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1, gpu: "1"}
            exp_annotations:
              summary: MPS on GPU 1 of n1 is not running

  - interval: 1m
    input_series:
      - {series: 'gpuslice_gpu_memory_unmanaged_bytes{instance="n1", gpu="0"}', values: 5x20}
      - {series: 'gpuslice_gpu_memory_unmanaged_bytes{instance="n1", gpu="1"}', values: 25x20}
      - {series: 'gpuslice_gpu_memory_unmanaged_bytes{instance="n1", gpu="2"}', values: 25x20}
      - {series: 'gpuslice_gpu_memory_total_bytes{instance="n1", gpu="0"}', values: 100x20}
      - {series: 'gpuslice_gpu_memory_total_bytes{instance="n1", gpu="1"}', values: 100x20}
      - {series: 'gpuslice_gpu_memory_total_bytes{instance="n1", gpu="2"}', values: 100x20}
      - {series: 'gpuslice_gpu_drained{instance="n1", gpu="2"}', values: 1x20}
    alert_rule_test:
      - {alertname: GpusliceMemoryOutsideSlices, eval_time: 14m}
      - alertname: GpusliceMemoryOutsideSlices
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1, gpu: "1"}
            exp_annotations:
              summary: Programs outside gpuslice hold 25% of GPU 1 on n1

  - interval: 1m
    input_series:
      - {series: 'gpuslice_slice_warnings{instance="n1", user="ada", slice="a"}', values: 0x10}
      - {series: 'gpuslice_slice_warnings{instance="n1", user="ada", slice="b"}', values: 1x10}
    alert_rule_test:
      - {alertname: GpusliceSliceWarning, eval_time: 4m}
      - alertname: GpusliceSliceWarning
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1, user: ada, slice: b}
            exp_annotations:
              summary: gpuslice ls on n1 has a warning about ada/b

  - interval: 1m
    input_series:
      - {series: 'gpuslice_queue_oldest_time_seconds{instance="n1"}', values: 0x70}
    alert_rule_test:
      - {alertname: GpusliceLongWait, eval_time: 59m}
      - alertname: GpusliceLongWait
        eval_time: 67m
        exp_alerts:
          - exp_labels: {severity: warning, instance: n1}
            exp_annotations:
              summary: A request on n1 has waited for over an hour

  - interval: 1m
    input_series:
      - {series: 'gpuslice_user_out_of_memory_jobs_total{instance="n1", user="ada"}', values: 0+1x30}
      - {series: 'gpuslice_user_out_of_memory_jobs_total{instance="n1", user="bob"}', values: 50x30}
    alert_rule_test:
      - {alertname: GpusliceJobsOutOfMemory, eval_time: 8m}
      - alertname: GpusliceJobsOutOfMemory
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: info, instance: n1, user: ada}
            exp_annotations:
              summary: Many jobs of ada on n1 are running out of memory
