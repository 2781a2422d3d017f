"""Says why the Hub refused a request or a download broke, in the Hub's own words. Needs no torch."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from httpx2 import HTTPError, TransportError
from huggingface_hub import errors

from fa2_recipes.errors import InputError, first_line

_NEW_TOKEN = "Run `hf auth login` with a valid token. HF_TOKEN takes its place if it is set: change or unset it."
_FIXES = {
    402: "Check the plan, the limits and the billing of the account or organization on the Hub.",
    403: "Give the token the right to read this repository, or ask its owner for access.",
    429: "Wait, then run the same command. Logging in with `hf auth login` raises the limit.",
}
_LATER = "Run the same command later. HF_HUB_OFFLINE=1 uses only what is in the cache."


@contextmanager
def explaining(name: str) -> Iterator[None]:
    """Raises an InputError if the Hub refuses the repository `name`, or its download breaks. Other errors pass.

    Libraries wrap such errors in their own, so the whole chain of causes is read.
    """
    try:
        yield
    # The Hub's client for large files reports its failures as RuntimeError.
    except (HTTPError, OSError, ValueError, RuntimeError) as error:
        if explained := _refusal(name, error) or _broken_download(name, error):
            raise explained from error
        raise


def answer(error: BaseException) -> errors.HfHubHTTPError | None:
    """The Hub's own answer among the causes of `error`, if it gave one."""
    answers = [cause for cause in causes(error) if isinstance(cause, errors.HfHubHTTPError)]
    return answers[-1] if answers else None


def reason(error: BaseException) -> str:
    """The Hub's status and its whole message on one line, or else the text of `error`."""
    if refusal := answer(error):
        words = refusal.server_message or refusal.response.reason_phrase
        return f"{' '.join(words.split()).rstrip('.')} (HTTP {refusal.response.status_code})"
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """`error`, then what led to it."""
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _refusal(name: str, error: BaseException) -> InputError | None:
    """None for a repository or a file that is not there, which only the caller can explain."""
    if not (refusal := answer(error)):
        return None
    status = refusal.response.status_code
    # Without a token, 401 is also the answer for a name that does not exist.
    if status == 401 and "authorization" in refusal.response.request.headers:
        return InputError(f"The Hub refuses the token, so {name} cannot be fetched: {reason(error)}.", _NEW_TOKEN)
    if isinstance(refusal, errors.GatedRepoError):
        fix = f"Accept its terms at https://huggingface.co/{name}, then run `hf auth login`."
        return InputError(f"{name} is gated, and this account has no access: {reason(error)}.", fix)
    if status in (401, 404):
        return None
    return InputError(f"The Hub refuses to give {name}: {reason(error)}.", _FIXES.get(status, _LATER))


def _broken_download(name: str, error: BaseException) -> InputError | None:
    if answer(error) or any(isinstance(one, errors.LocalEntryNotFoundError) for one in causes(error)):
        return None
    for cause in causes(error):
        # A full disk, a short file and a failure of the client for large files have no class of their own.
        functions = {frame.f_code.co_name for frame, _ in traceback.walk_tb(cause.__traceback__)}
        if isinstance(cause, TransportError) or functions & {"http_get", "xet_get"}:
            fix = "Check the network, and the room in the Hub's cache (HF_HOME). Then run the same command again."
            return InputError(f"The download of {name} broke off: {first_line(cause).rstrip('.')}.", fix)
    return None
