# From the root of a clone: prefect deploy --all --prefect-file deployments/prefect.yaml
name: prefect-gpusafe

# Workers use the clone that this was deployed from. To have them fetch the code instead:
#   - prefect.deployments.steps.git_clone:
#       repository: "{{ $REPOSITORY_URL }}"
pull:
  - prefect.deployments.steps.set_working_directory:
      directory: "{{ clone.stdout }}"

build:
  - prefect.deployments.steps.run_shell_script:
      id: clone
      script: pwd
      stream_output: false

deployments:
  - name: nightly
    entrypoint: flows/retrain.py:retrain
    description: Retrains the digits model from the promoted one, and promotes the result unless it is worse.
    tags: [gpusafe] # for automations.yaml
    parameters:
      epochs: 15
      start_from: promoted
    schedules:
      - cron: "0 2 * * *"
        timezone: UTC
    # No concurrency_limit: Prefect would crash a training when its server restarts and forgets the lease.
    # To keep runs from overlapping, give the worker --limit 1.
    work_pool:
      name: gpu
      # Without these, a run embeds a Ray on the worker's machine, and saves under the worker's PREFECT_HOME.
      # job_variables:
      #   env:
      #     PREFECT_GPUSAFE_ADDRESS: ray://HEAD:10001
      #     PREFECT_GPUSAFE_STORAGE: s3://BUCKET/checkpoints
