# Rules for Prometheus. The first expects the scrape job to be named gpuslice.
groups:
  - name: gpuslice
    rules:
      - alert: GpusliceDown
        expr: up{job="gpuslice"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: >-
            The exporter or the agent on {{ $labels.instance }} does not answer

      - alert: GpusliceGpuUnhealthy
        expr: gpuslice_gpu_healthy == 0 unless gpuslice_gpu_drained == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: >-
            GPU {{ $labels.gpu }} on {{ $labels.instance }} has a fault; gpuslice ls says which

      - alert: GpusliceGpuMissing
        expr: gpuslice_gpus_missing > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: >-
            {{ $value }} GPU(s) on {{ $labels.instance }} have not answered since the agent started

      - alert: GpusliceMpsDown
        expr: gpuslice_gpu_mps_running == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            MPS on GPU {{ $labels.gpu }} of {{ $labels.instance }} is not running

      - alert: GpusliceMemoryOutsideSlices
        expr: >-
          gpuslice_gpu_memory_unmanaged_bytes / gpuslice_gpu_memory_total_bytes > 0.1
          unless gpuslice_gpu_drained == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            Programs outside gpuslice hold {{ $value | humanizePercentage }} of GPU {{ $labels.gpu }} on {{ $labels.instance }}

      - alert: GpusliceSliceWarning
        expr: gpuslice_slice_warnings > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            gpuslice ls on {{ $labels.instance }} has a warning about {{ $labels.user }}/{{ $labels.slice }}

      - alert: GpusliceLongWait
        expr: time() - gpuslice_queue_oldest_time_seconds > 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            A request on {{ $labels.instance }} has waited for over an hour

      - alert: GpusliceJobsOutOfMemory
        expr: increase(gpuslice_user_out_of_memory_jobs_total[30m]) > 10
        for: 5m
        labels: {severity: info}
        annotations:
          summary: >-
            Many jobs of {{ $labels.user }} on {{ $labels.instance }} are running out of memory
