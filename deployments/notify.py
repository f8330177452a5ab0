"""Makes the automation that sends a notification when a GPU task's attempt fails.

python deployments/notify.py slack-webhook/team

An automation names its notification block by an id that differs from server to server, so this is no YAML file.
"""

import argparse

from prefect.client.orchestration import get_client
from prefect.events.actions import SendNotification
from prefect.events.schemas.automations import AutomationCore, EventTrigger
from prefect.exceptions import ObjectNotFound

NAME = "gpusafe-notify"
SUBJECT = "{{ event.resource.name }}: attempt {{ event.payload.attempt }} failed"
BODY = "{{ event.payload.cause }}\n\nFlow run {{ flow_run.name }} ({{ flow_run.id }})"


def install(slug: str) -> None:
    """Replaces the automation if it is there."""
    kind, _, name = slug.strip().partition("/")
    with get_client(sync_client=True) as client:
        try:
            block = client.read_block_document_by_name(name, kind, include_secrets=False)
        except ObjectNotFound:
            raise SystemExit(f"There is no block {slug}. `prefect block ls` lists the saved ones.") from None
        automation = AutomationCore(
            name=NAME,
            description="Sends the first cause of a GPU task's failed attempt.",
            trigger=EventTrigger(expect={"prefect-gpusafe.attempt.failed"}),
            actions=[SendNotification(block_document_id=block.id, subject=SUBJECT, body=BODY)],
        )
        earlier = client.read_automations_by_name(NAME)
        client.create_automation(automation)
        for old in earlier:
            client.delete_automation(old.id)
    print(f"The automation {NAME} now notifies {slug}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("block", help="the slug of a saved notification block, such as slack-webhook/team")
    install(parser.parse_args().block)
