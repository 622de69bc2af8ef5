"""This module turns a failed request to the Hugging Face hub into a message that names the cause and the remedy."""

from halu.errors import HaluError

LOG_IN = "run `hf auth login` or set HF_TOKEN, on every machine that loads the model"


def is_refusal(error: Exception) -> bool:
    """Return whether the hub itself denied a request, as opposed to being down or behind a firewall."""
    from huggingface_hub import errors

    if isinstance(error, errors.RepositoryNotFoundError | errors.DisabledRepoError):
        return True
    if not isinstance(error, errors.HfHubHTTPError):
        return False
    return error.response.status_code in (401, 403) and "X-Error-Message" in error.response.headers


def hub_error(name: str, revision: str | None, error: BaseException) -> HaluError:
    """Return the error to show when huggingface_hub raised `error` for a file of the model `name`."""
    from huggingface_hub import constants, errors, get_token

    if isinstance(error, errors.LocalEntryNotFoundError):
        # huggingface_hub reports a 403, like a lost connection, as a file that its cache lacks.
        error = error.__cause__ or error
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    page, not_given = f"{constants.ENDPOINT}/{name}", f"The model {name} is not a folder, and the hub did not give it."
    if isinstance(error, errors.GatedRepoError):
        if not get_token():
            why = f"no Hugging Face token is set. Request access at {page}, then {LOG_IN}"
        elif status == 401:
            why = f"the hub does not accept your token. Request access at {page}, make a new token, then {LOG_IN}"
        else:
            why = f"your token's account has no access yet. Request it at {page}, and wait until it is granted"
        return HaluError(f"The model {name} is gated, and {why}.")
    if isinstance(error, errors.RepositoryNotFoundError):
        advice = f"The hub has no such repository, or it is private. Check the name. For a private model, {LOG_IN}."
    elif isinstance(error, errors.RevisionNotFoundError):
        advice = f"It has no revision {revision}. Choose a branch, a tag or a commit from {page}."
    elif isinstance(error, errors.RemoteEntryNotFoundError):
        advice = "Its repository has no config.json. Choose a checkpoint in the format of transformers."
    elif status == 401:
        advice = f"The hub does not accept your token. Make a new one, then {LOG_IN}."
    elif status == 403:
        advice = f"Check that your token may read gated repositories, and this one. The cause is: {cause}."
    elif isinstance(error, errors.HFValidationError):
        advice = "Give the path of a folder that exists, or a name such as `owner/model`."
    elif constants.HF_HUB_OFFLINE:
        advice = "HF_HUB_OFFLINE is set, and the model is not in the local cache. Unset it, or check the name."
    else:
        advice = f"{constants.ENDPOINT} cannot be reached. Check the connection. The cause is: {cause}."
    return HaluError(f"{not_given} {advice}")
