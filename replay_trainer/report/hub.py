"""Publishes a report to a model that is already on the Hub."""

from pathlib import Path

from huggingface_hub import CommitInfo, CommitOperationAdd, HfApi
from huggingface_hub.errors import RemoteEntryNotFoundError, RepositoryNotFoundError

from replay_trainer.report.card import updated_card
from replay_trainer.report.report import Report


def publish(
    report: Report,
    repo_id: str,
    *,
    create_pr: bool = False,
    revision: str | None = None,
    token: str | None = None,
    include_examples: bool = False,
) -> CommitInfo:
    """Update the retention section of an existing repo's card, with its plots and JSON report, in one commit.

    If the repo changes meanwhile, the Hub refuses the commit.

    Args:
        report: What to publish.
        repo_id: The model's repo, as `owner/name`.
        create_pr: Open a pull request, and leave the branch as it is.
        revision: The branch to commit to. Defaults to the main one.
        token: A Hub access token. Defaults to the one that you are logged in with.
        include_examples: Quote items that the tuned model newly gets wrong.

    Returns:
        The commit, or the pull request.
    """
    api = HfApi(token=token)
    try:
        head = api.model_info(repo_id, revision=revision).sha
    except RepositoryNotFoundError:
        raise ValueError(
            f"The Hub has no model {repo_id} that your token can see. Push the model first, or log in."
        ) from None
    try:
        existing = Path(api.hf_hub_download(repo_id, "README.md", revision=head)).read_bytes()
    except RemoteEntryNotFoundError:
        existing = b""
    try:
        card, attachments = updated_card(report, existing, repo_id.rpartition("/")[2], include_examples)
    except ValueError as error:
        raise ValueError(f"The card of {repo_id} was left as it is: {error}") from None
    return api.create_commit(
        repo_id,
        [CommitOperationAdd(name, content) for name, content in {"README.md": card, **attachments}.items()],
        commit_message="Update the retention report",
        revision=revision,
        create_pr=create_pr,
        parent_commit=head,
    )
