"""A public bucket on a loopback S3 server."""

import os
from contextlib import contextmanager

import boto3
import pytest
from moto.server import ThreadedMotoServer


@contextmanager
def serve_bucket(name, content_by_key):
    """Within the context, boto3 reaches only this server, and uses none of the user's configuration."""
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        with pytest.MonkeyPatch.context() as patch:
            for variable in [key for key in os.environ if key.startswith("AWS_") or "PROXY" in key.upper()]:
                patch.delenv(variable)
            patch.setenv("AWS_ENDPOINT_URL", "http://{}:{}".format(*server.get_host_and_port()))
            patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
            patch.setenv("AWS_CONFIG_FILE", os.devnull)
            patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
            client = boto3.client("s3", "us-east-1", aws_access_key_id="dummy", aws_secret_access_key="dummy")
            client.create_bucket(Bucket=name, ACL="public-read")
            for key, content in content_by_key.items():
                client.put_object(Bucket=name, Key=key, Body=content, ACL="public-read")
            yield
    finally:
        server.stop()
