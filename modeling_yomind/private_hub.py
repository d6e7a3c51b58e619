"""Hub uploads that are private unless the caller passes `private=False`: the files describe people's brains."""

from pathlib import Path

from transformers.utils.hub import hf_api

# The arguments of `save_pretrained` that only the upload uses, and those that both steps use.
UPLOAD_OPTIONS = ("private", "token", "commit_message", "commit_description", "create_pr", "revision")
SHARED_OPTIONS = ("max_shard_size",)

type HubOption = str | int | Path | None  # the value of a keyword that is forwarded to transformers


class PrivateHubMixin:
    """List it before the transformers base class. A subclass's `save_pretrained` forwards its keywords to this one."""

    def push_to_hub(self, repo_id: str, *, private: HubOption = True, **kwargs: HubOption) -> str:
        """As in transformers, but a new repository is private and a public one is refused, unless `private=False`."""
        private, token = private is not False, kwargs.get("token")
        repo_id = hf_api().create_repo(repo_id, private=private, token=token, exist_ok=True).repo_id
        if private and not hf_api().repo_info(repo_id, token=token).private:
            raise PermissionError(
                f"repo_id {repo_id!r} is a public repository, and this upload holds data about subjects' brains. "
                "Make the repository private, choose another repo_id, or pass private=False to publish."
            )
        return super().push_to_hub(repo_id, private=private, **kwargs)  # type: ignore[misc]

    def save_pretrained(
        self, save_directory: str | Path, *, push_to_hub: bool = False, **kwargs: HubOption
    ) -> list[str]:
        """As in transformers. With `push_to_hub=True`, the upload goes through this class's `push_to_hub`."""
        repo_id = str(kwargs.pop("repo_id", None) or Path(save_directory).resolve().name)
        upload_options = {key: kwargs.pop(key) for key in UPLOAD_OPTIONS if key in kwargs}
        upload_options |= {key: kwargs[key] for key in SHARED_OPTIONS if key in kwargs}
        saved_files = super().save_pretrained(str(save_directory), **kwargs)  # type: ignore[misc]
        if push_to_hub and kwargs.get("is_main_process", True):
            self.push_to_hub(repo_id, **upload_options)
        return saved_files
