import json

from tests.hub_server import HubServer, Repo
from tests.test_released_formats import FIXTURES

CLIENT = """
import json, sys
from modeling_yomind import FmriToTextPipeline, YoMindModel, YoMindProcessor
model, processor = YoMindModel.from_pretrained(sys.argv[1]), YoMindProcessor.from_pretrained(sys.argv[1])
objects = {"model": model, "config": model.config, "processor": processor}
objects["pipeline"] = FmriToTextPipeline(model=model, processor=processor)
refused = []
for kind in sys.argv[2:]:
    uploader = objects[kind]
    uploader.push_to_hub(f"{kind}-pushed")
    uploader.push_to_hub(f"lab/{kind}-none", private=None)
    uploader.save_pretrained(f"{kind}-saved", push_to_hub=True)
    uploader.push_to_hub(f"lab/{kind}-public", private=False)
    uploader.save_pretrained("local", push_to_hub=True, repo_id=f"lab/{kind}-saved-public", private=False)
    for upload in (uploader.push_to_hub, lambda name: uploader.save_pretrained("copy", push_to_hub=True, repo_id=name)):
        try:
            upload("lab/existing")
        except PermissionError as error:
            refused.append(str(error))
print(json.dumps(refused))
"""
KINDS = ["model", "config", "processor", "pipeline"]


def test_every_upload_is_private_unless_private_is_false(tmp_path):
    with HubServer(tmp_path) as hub:
        existing = hub.repos["models", "lab/existing"] = Repo(private=False)
        refused = json.loads(hub.run(CLIENT, FIXTURES / "ridge", *KINDS))
    assert len(refused) == 2 * len(KINDS) and all("private=False" in message for message in refused)
    assert not existing.files
    repos = {name: repo for (_, name), repo in hub.repos.items() if repo is not existing}
    assert len(repos) == 5 * len(KINDS)
    for name, repo in repos.items():
        assert repo.files and repo.private != name.endswith("-public"), name
    assert {"model.safetensors", "modeling_yomind.py", "private_hub.py"} <= repos["tester/model-saved"].files.keys()
