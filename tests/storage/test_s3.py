"""A bucket's later reads, which repeat its first request with other keys."""

import base64
import json
import re
import time
import traceback
import urllib.parse
import zlib

import pytest
from remote_stores import note_pauses, serving_calls, serving_s3

import feedline as fl
from feedline.storage import files

pytestmark = pytest.mark.slow

NAMES = ["a", "d/ö +%41&=~*'.bin", "d//b", "c"]


class Bucket:
    """Answers with an object's name, if the request is signed for its region."""

    def __init__(self):
        self.region, self.requests, self.answers = "us-east-1", [], []

    def __call__(self, request):
        self.requests.append((request.path, request.headers))
        if self.answers:
            return self.answers.pop()
        if signed := request.headers["Authorization"]:
            if f"/{self.region}/" not in signed:
                body = b"<Error><Code>AuthorizationHeaderMalformed</Code></Error>"
                moved = f"<Region>{self.region}</Region></Error>".encode()
                headers = {"x-amz-bucket-region": self.region}
                return 400, headers, body.replace(b"</Error>", moved)
            if not signed.endswith(self._signature(request)):
                return 403, {}, b"<Error><Code>SignatureDoesNotMatch</Code></Error>"
        return 206, {}, urllib.parse.unquote(request.path).removeprefix("/bucket/").encode()

    def _signature(self, request):
        from botocore.auth import S3SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.credentials import Credentials

        covered = re.search(r"SignedHeaders=([^,]+)", request.headers["Authorization"])[1]
        covered = {name: request.headers[name] for name in covered.split(";")}
        assert {n.lower() for n in request.headers if n.lower().startswith("x-amz")} <= {*covered}
        received = AWSRequest("GET", self.endpoint + request.path, covered)
        received.context["timestamp"] = request.headers["X-Amz-Date"]
        signer = S3SigV4Auth(Credentials("any", "dummy"), "s3", self.region)
        text = signer.string_to_sign(received, signer.canonical_request(received))
        return signer.signature(text, received)

    def read(self, name, **options):
        options["endpoint_url"] = self.endpoint
        return files.read(*files.labelled("Test", [f"s3://bucket/{name}"], options)).decode()


@pytest.fixture
def bucket():
    import s3fs

    # A client would remember an earlier test's server that had the same port.
    s3fs.S3FileSystem.clear_instance_cache()
    with serving_s3(), serving_calls(store := Bucket()) as store.endpoint:
        yield store


@pytest.mark.parametrize(
    ("options", "header", "value"),
    [
        ({}, "Range", "bytes=0-"),
        ({"anon": True}, "Authorization", None),
        ({"requester_pays": True}, "x-amz-request-payer", "requester"),
        ({"key": "key", "secret": "dummy", "token": "t0ken"}, "X-Amz-Security-Token", "t0ken"),
        (
            {"s3_additional_kwargs": {"ExpectedBucketOwner": "1"}},
            "x-amz-expected-bucket-owner",
            "1",
        ),
    ],
)
def test_every_read_has_the_options_and_only_the_first_is_a_whole_call(
    bucket, monkeypatch, options, header, value
):
    assert bucket.read(NAMES[1], **options) == NAMES[1]
    monkeypatch.delattr("s3fs.S3FileSystem._call_s3")
    assert [bucket.read(name, **options) for name in NAMES] == NAMES
    assert [headers[header] for _, headers in bucket.requests] == [value] * 5
    assert bucket.requests[0][0] == bucket.requests[2][0]


def test_each_read_names_its_own_version(bucket):
    names = ["a?versionId=1+", "b", "c?versionId=2+=", "d"]
    assert [bucket.read(name, version_aware=True) for name in names] == names
    assert bucket.requests[2][0] == "/bucket/c?versionId=2%2B%3D"


def test_a_bucket_is_followed_to_its_region_once_and_again_when_it_moves(bucket):
    for bucket.region, misses in [("eu-west-1", 1), ("us-west-2", 2)]:
        bucket.requests.clear()
        assert [bucket.read(name) for name in NAMES] == NAMES
        assert len(bucket.requests) == len(NAMES) + misses


def test_credentials_are_renewed(bucket, monkeypatch, tmp_path):
    def issue(key):
        # So soon that botocore asks again for each request.
        expiry = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + 300))
        issued = {"AccessKeyId": key, "SecretAccessKey": "dummy", "Expiration": expiry}
        (tmp_path / "issued").write_text(json.dumps({"Version": 1} | issued))

    (tmp_path / "config").write_text(f"[profile p]\ncredential_process = cat {tmp_path}/issued")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    for key in ("FIRST", "SECOND"):
        issue(key)
        assert bucket.read("a", profile="p") == "a"
        assert f"Credential={key}/" in bucket.requests[-1][1]["Authorization"]


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (403, "AccessDenied", "AccessDenied: It's so.*Check the credentials"),
        (404, "NoSuchKey", "no such file.*Check the path"),
        (400, "ExpiredToken", "Renew them"),
    ],
)
def test_a_later_refusal_is_named_and_shows_no_secret(bucket, status, code, message):
    bucket.read("a")
    said = "<Message>It&apos;s so.</Message><Key>expired</Key><Token-0>hidden</Token-0>"
    bucket.answers = [(status, {}, f"<Error><Code>{code}</Code>{said}</Error>".encode())] * 2
    with pytest.raises(fl.DataError, match=message) as caught:
        bucket.read("b")
    assert not re.search("hidden|Signature", "".join(traceback.format_exception(caught.value)))


CRC_OF_B = base64.b64encode(zlib.crc32(b"b").to_bytes(4)).decode()


@pytest.mark.parametrize(
    ("answer", "least"),
    [
        ((503, {"Retry-After": "100"}, b""), 100),
        ((500, {}, b"<html>"), 0),
        ((206, {"x-amz-checksum-crc32": CRC_OF_B}, b"x"), 0),
    ],
)
def test_a_later_failure_or_a_damaged_reply_is_tried_again(bucket, monkeypatch, answer, least):
    bucket.read("a")
    pauses, bucket.answers = note_pauses(monkeypatch), [answer]
    assert bucket.read("b") == "b"
    assert [pause > least for pause in pauses] == [True]
