"""Reading a range from S3, without working out the same endpoint and headers for each object.

Those take most of the CPU of a call of botocore's. So a bucket's first read is a whole call, which
also follows redirects to the bucket's region. Later reads are that request with another key.
botocore signs each with its current credentials, sends it on its own connections, checks the
reply's length and checksum, and parses its errors.
"""

from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple
from urllib.parse import quote

from feedline import lazy

_OPERATION = "GetObject"
# What S3 answers to a request that was sent to, or signed for, another region.
_MISDIRECTED = 301, 302, 307, 400
# A signature needn't cover these, and each header that it covers makes it slower.
_UNSIGNED = "Range", "User-Agent"


class Part(NamedTuple):
    data: bytes
    etag: str
    content_range: str


class _Request(NamedTuple):
    """A GET as botocore has built it, before its signature."""

    url: str
    # The path that the older kind of signature covers.
    auth_path: str | None
    headers: dict[str, str]
    context: dict[str, Any]
    signer: Any


# The requests of this task's call, of which the last has followed any redirect.
_built = ContextVar[list[_Request]]("built")


async def read(system: Any, path: str, wanted: str) -> Part:
    """`system` is s3fs's file system, and `wanted` the value of a Range header."""
    bucket, key, version = system.split_path(path)
    await system.set_session()
    client = await system.get_s3(bucket)
    examples, name = _examples_of(client), quote(key, safe="/~")
    ending = f"{name}?versionId={quote(version, safe='')}" if version else name
    if (example := examples.get(bucket)) and key:
        if part := await _read_like(example, client, name, ending, wanted):
            return part
        examples.pop(bucket, None)
    _built.set(built := list[_Request]())
    options = system.req_kw | {"Range": wanted} | ({"VersionId": version} if version else {})
    reply = await system._call_s3("get_object", Bucket=bucket, Key=key, **options)
    if built and (last := built[-1]).url.endswith(f"/{ending}"):
        examples[bucket] = last._replace(
            url=last.url.removesuffix(ending),
            auth_path=last.auth_path and last.auth_path.removesuffix(name),
        )
    return Part(await _all_of(reply["Body"]), reply.get("ETag", ""), reply.get("ContentRange", ""))


def _examples_of(client: Any) -> dict[str, _Request]:
    """For each bucket, a request that has succeeded, without its key."""
    examples: dict[str, _Request] | None = vars(client).get("_feedline_examples")
    if examples is None:
        examples = client._feedline_examples = {}
        # First, since the other handlers will see each later request too.
        client.meta.events.register_first(f"before-sign.s3.{_OPERATION}", _note)
    return examples


def _note(request: Any, request_signer: Any, **_: Any) -> None:
    if (built := _built.get(None)) is not None:
        headers = dict(request.headers.items())
        built.append(
            _Request(request.url, request.auth_path, headers, request.context, request_signer)
        )


async def _read_like(
    example: _Request, client: Any, name: str, ending: str, wanted: str
) -> Part | None:
    """None if the bucket may have moved."""
    bodiless, prepared, endpoints = _botocore()
    request = bodiless(
        "GET",
        example.url + ending,
        {header: value for header, value in example.headers.items() if header not in _UNSIGNED},
        auth_path=example.auth_path and example.auth_path + name,
    )
    request.context = example.context.copy()
    await example.signer.sign(_OPERATION, request)
    headers = example.headers | dict(request.headers.raw_items()) | {"Range": wanted}
    sent = prepared("GET", request.url, headers, None, stream_output=True)
    response = await client._endpoint.http_session.send(sent)
    model = client.meta.service_model.operation_model(_OPERATION)
    reply = await endpoints.convert_to_response_dict(response, model)
    if reply["status_code"] in _MISDIRECTED:
        return None
    if reply["status_code"] >= 300:
        parser = lazy.require("botocore.parsers", "remote").create_parser("rest-xml")
        raise client.exceptions.ClientError(parser.parse(reply, model.output_shape), _OPERATION)
    await endpoints.handle_checksum_body(response, reply, request.context, model)
    said = reply["headers"]
    return Part(await _all_of(reply["body"]), said.get("etag", ""), said.get("content-range", ""))


@cache
def _botocore() -> tuple[Any, Any, Any]:
    """The classes of an unsigned and a signed request, and the module that reads replies."""
    requests = lazy.require("botocore.awsrequest", "remote")
    # A signer asks for the body, which `AWSRequest` finds by preparing all of the request.
    bodiless = type("Get", (requests.AWSRequest,), {"body": None})
    return bodiless, requests.AWSPreparedRequest, lazy.require("aiobotocore.endpoint", "remote")


async def _all_of(body: Any) -> bytes:
    try:
        data: bytes = await body.read()
        return data
    finally:
        body.close()
