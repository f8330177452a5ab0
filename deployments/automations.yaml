# Runs a Crashed flow run again, which then resumes from its checkpoints:
#   prefect automation create --from-file deployments/automations.yaml
# They apply to the deployments that have the tag "gpusafe".
automations:
  - name: gpusafe-crash-silent-runs
    description: Marks a run as Crashed when its heartbeats stop, as after a reboot of the worker's machine.
    trigger:
      type: event
      posture: Proactive
      match:
        prefect.resource.id: prefect.flow-run.*
      match_related:
        prefect.resource.id: prefect.tag.gpusafe
      after: [prefect.flow-run.heartbeat]
      expect: [prefect.flow-run.*]
      for_each: [prefect.resource.id]
      threshold: 1
      within: 900 # five heartbeats, and longer than any restart of the server should take
    actions:
      - type: change-flow-run-state
        state: CRASHED
        message: Its heartbeats stopped.

  # A worker reports one crash twice. A run that was scheduled at the first report would be crashed again by the second.
  # So two automations note that the run is to come back, and the last schedules it a minute later.
  - name: gpusafe-note-crashed-runs
    description: Names a run AwaitingRerun if it crashed while running, in one of its first three starts.
    trigger:
      type: event
      posture: Reactive
      match:
        prefect.resource.id: prefect.flow-run.*
        prefect.run-count: ["1", "2", "3"]
      match_related:
        prefect.resource.id: prefect.tag.gpusafe
      after: [prefect.flow-run.Running] # a run that cannot even start would otherwise come back for ever
      expect: [prefect.flow-run.Crashed]
      for_each: [prefect.resource.id]
      threshold: 1
      within: 2592000 # 30 days, the longest run that is covered
    actions: &await-rerun
      - type: change-flow-run-state
        state: CRASHED
        name: AwaitingRerun
        force: true
        message: It crashed, and is scheduled again in a minute.

  - name: gpusafe-note-allowed-reruns
    description: Does so in a later start too, unless the run has crashed three times since its training advanced.
    trigger:
      type: event
      posture: Reactive
      match:
        prefect.resource.id: prefect.flow-run.*
      match_related:
        prefect.resource.id: prefect.tag.gpusafe
      after: [prefect-gpusafe.rerun.allowed] # The run counts its own crashes.
      expect: [prefect.flow-run.Crashed]
      for_each: [prefect.resource.id]
      threshold: 1
      within: 2592000
    actions: *await-rerun

  - name: gpusafe-schedule-noted-runs
    description: Schedules a run that is AwaitingRerun, unless someone has dealt with it meanwhile.
    trigger:
      type: event
      posture: Proactive
      match:
        prefect.resource.id: prefect.flow-run.*
      match_related:
        prefect.resource.id: prefect.tag.gpusafe
      after: [prefect.flow-run.AwaitingRerun]
      expect:
        - prefect.flow-run.AwaitingRetry
        - prefect.flow-run.Scheduled
        - prefect.flow-run.Pending
        - prefect.flow-run.Running
        - prefect.flow-run.Cancelled
        - prefect.flow-run.Failed
        - prefect.flow-run.Completed
      for_each: [prefect.resource.id]
      threshold: 1
      within: 60
    actions:
      - type: change-flow-run-state
        state: SCHEDULED
        name: AwaitingRetry
        message: It crashed, and resumes from its checkpoints.
