"""Streams the files of a multipart/form-data request into one attachment directory."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from reprlib import repr as short_repr

from multipart import MultipartError, MultipartSegment, PushMultipartParser, parse_options_header

from sendoff.core.attachment_reference import MAX_ATTACHMENT_COUNT, AttachmentReferences
from sendoff.hub.attachments import create_upload_directory
from sendoff.hub.errors import HttpError
from sendoff.hub.requests import HubRequest, get_hub, stream_body

FORM_MEDIA_TYPE = "multipart/form-data"
# An upper bound for the boundary and the headers of one part.
MAX_PART_OVERHEAD_BYTES = 64 * 1024

# A part is its segment, then its chunks, then None.
type _ParserEvent = MultipartSegment | bytes | None


async def save_form_files(request: HubRequest) -> AttachmentReferences:
    """Store each part of the form under its file name, or else its field name. All or none."""
    attachments, directory = get_hub(request).attachments, create_upload_directory(request.user)
    references: AttachmentReferences = {}
    try:
        async with aclosing(_parse_form(request, attachments.max_bytes)) as events:
            async for segment in events:
                assert isinstance(segment, MultipartSegment)
                name = _get_attachment_name(segment, references)
                chunks = _read_part(events, name, attachments.max_bytes)
                path = f"{directory}/{len(references)}"
                references[name] = await attachments.save_file(request.user, path, chunks)
    except Exception:
        if references:
            await attachments.delete_directory(directory)
        raise
    if not references:
        raise HttpError(400, "the form has no files: with curl, use -F file=@NAME for each")
    return references


async def _parse_form(request: HubRequest, max_file_bytes: int) -> AsyncGenerator[_ParserEvent]:
    media_type, options = parse_options_header(request.headers.get("content-type", ""))
    if media_type != FORM_MEDIA_TYPE:
        raise HttpError(415, f"send the files as {FORM_MEDIA_TYPE}: with curl, use -F file=@NAME")
    max_bytes = MAX_ATTACHMENT_COUNT * (max_file_bytes + MAX_PART_OVERHEAD_BYTES)
    try:
        parser = PushMultipartParser(options.get("boundary", ""))
        async for chunk in stream_body(request, max_bytes, "send fewer or smaller files"):
            # An empty chunk would end the parser's input.
            for event in parser.parse(chunk) if chunk else ():
                yield event
        parser.close()
    except MultipartError as error:
        raise HttpError(400, f"the body is not valid {FORM_MEDIA_TYPE}: {error}") from None


def _get_attachment_name(segment: MultipartSegment, references: AttachmentReferences) -> str:
    if len(references) == MAX_ATTACHMENT_COUNT:
        raise HttpError(413, f"the form has too many files: send up to {MAX_ATTACHMENT_COUNT}")
    name: str = segment.filename or segment.name
    if not name:
        raise HttpError(400, f"part {len(references) + 1} has no name: give it a filename")
    if name in references:
        raise HttpError(400, f"two files are named {short_repr(name)}: give each its own filename")
    return name


async def _read_part(
    events: AsyncIterator[_ParserEvent], name: str, max_bytes: int
) -> AsyncIterator[bytes]:
    size = 0
    while isinstance(chunk := await anext(events), bytes):
        if (size := size + len(chunk)) > max_bytes:
            raise HttpError(
                413, f"{short_repr(name)} exceeds the limit of {max_bytes:,} bytes: split the file"
            )
        yield chunk
