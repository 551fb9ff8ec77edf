"""The HTTP protocol of the ShopSimulator server, and the leases that this process holds there."""

import os
import threading
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from typing import Annotated, Any, TypeVar

import urllib3
from pydantic import BaseModel, Field, ValidationError

from l2t.data.records import show
from l2t.errors import UserError
from l2t.notes import note
from l2t.recipe.shop import ShopSimConfig

BACKOFF_S = 0.5
STALE_LEASE = 409
Reply = TypeVar("Reply", bound=BaseModel)


class ServerError(Exception):
    """The server failed, took too long, or said something that its protocol does not allow."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Health(BaseModel):
    ready: bool
    environment_slots: int


class Lease(BaseModel, frozen=True):
    env_idx: int
    lease_id: str


class Start(BaseModel):
    task_instruction: str
    user_persona: dict[str, Any] | None = None
    observation: str


class Step(BaseModel):
    done: bool
    observation: str
    reward_detail: dict[str, Any] = {}
    purchase: dict[str, Any] = {}
    goal: dict[str, Any] = {}


class Scores(BaseModel):
    values: dict[str, Annotated[float, Field(ge=0, le=1)]]


class Server:
    """Shared by all episodes. It never sends `release_all`, which would end other clients' episodes too."""

    def __init__(self, config: ShopSimConfig) -> None:
        self._config = config
        self._held: set[Lease] = set()
        self._unreleased: deque[Lease] = deque()  # finished with while the server could not be told
        self._resets: set[threading.Thread] = set()
        retry = urllib3.Retry(
            config.retries, redirect=False, backoff_factor=BACKOFF_S, respect_retry_after_header=False
        )
        # Only a failure to connect proves that a request has not arrived.
        self._if_unsent = retry.new(read=False, other=0)
        # The server frees the slot of a reset that it answers with an error.
        self._if_refused = self._if_unsent.new(
            status_forcelist=(500, 502, 503), allowed_methods=None, raise_on_status=False
        )
        self._always = self._if_refused.new(read=None)

    def check(self) -> None:
        config = self._config
        try:
            health = parse(Health, self._request("/healthz", None, self._always))
        except ServerError as error:
            raise UserError(
                f"env.url: {config.url}/healthz is not that of a ShopSimulator server with leases: {error}. "
                "Start the server that comes with ShopSimRL, or correct the address."
            ) from None
        if not health.ready:
            raise UserError(f"env.url: the server at {config.url} is still starting. Try again when it is ready.")
        wanted = config.max_live_episodes * int(os.environ.get("WORLD_SIZE", 1))
        if wanted > health.environment_slots:  # they take turns together, so one without a slot would stall the rest
            raise UserError(
                f"env.max_live_episodes asks for {wanted} slots over all ranks, and the server has "
                f"{health.environment_slots}. Lower it, or give the server more slots."
            )

    def reset(self, task_id: int) -> tuple[Lease, dict[str, Any]]:
        """The server grants a queued reset even if its client has gone, so a thread stays to give that slot back."""
        with suppress(IndexError):
            self.release(self._unreleased.popleft())
        granted: Future[tuple[Lease, dict[str, Any]]] = Future()
        thread = threading.Thread(target=self._await_slot, args=(task_id, granted), daemon=True)
        thread.start()
        try:
            return granted.result(self._config.slot_timeout_s)
        except TimeoutError:
            granted.add_done_callback(lambda late: late.exception() or self.release(late.result()[0]))
            raise ServerError(f"no slot came free within {self._config.slot_timeout_s:g} s") from None

    def act(self, lease: Lease, **request: str) -> Step:
        return parse(Step, self._call(lease.model_dump() | request, self._if_unsent))

    def release(self, lease: Lease) -> None:
        """Never raises. A lease that cannot be given back now is tried again at a later reset, and at exit."""
        try:
            self._call(lease.model_dump() | {"action": "release_one"}, self._always)
        except ServerError as error:
            if error.status != STALE_LEASE:  # which means that the slot is no longer ours
                self._unreleased.append(lease)
                return
        self._held.discard(lease)

    def leave(self) -> None:
        """Gives back every slot. Each that comes free may be granted to a reset that still waits in the queue."""
        while self._held or self._resets:
            for lease in list(self._held):
                self.release(lease)
                if lease in self._held:
                    note(f"{self._config.url} does not answer. Restart it to free the slots that this run still holds.")
                    return
            for thread in list(self._resets):
                thread.join(self._config.request_timeout_s)
                if self._held:
                    break
                if thread.is_alive():
                    note(f"{self._config.url} still has this run in its queue. Restart it to keep all of its slots.")
                    return

    def _await_slot(self, task_id: int, granted: Future[tuple[Lease, dict[str, Any]]]) -> None:
        self._resets.add(threading.current_thread())
        request = {"action": "reset", "idx": task_id, "if_persona": True, "interaction_mode": "single_turn"}
        try:
            result = self._call(request | {"include_private_goal": False}, self._if_refused, patient=True)
            self._held.add(lease := parse(Lease, result))
            granted.set_result((lease, result))
        except ServerError as error:
            granted.set_exception(error)
        finally:
            self._resets.discard(threading.current_thread())

    def _call(self, request: dict[str, Any], retry: urllib3.Retry, *, patient: bool = False) -> dict[str, Any]:
        return self._request("/api/shop_agent", request, retry, patient=patient)

    def _request(self, path: str, body: Any, retry: urllib3.Retry, *, patient: bool = False) -> dict[str, Any]:
        url, seconds = self._config.url.rstrip("/") + path, self._config.request_timeout_s
        timeout = urllib3.Timeout(connect=seconds, read=None if patient else seconds)
        try:
            with urllib3.PoolManager() as http:  # a kept connection could be dead, and its failure is ambiguous
                method = "POST" if body else "GET"
                reply = http.request(method, url, json=body, retries=retry, timeout=timeout, redirect=False)
            result = reply.json()
        except urllib3.exceptions.HTTPError as error:
            raise ServerError(f"no reply: {getattr(error, 'reason', None) or error}") from None
        except (ValueError, RecursionError):
            raise ServerError(f"status {reply.status}, and a reply that is not JSON") from None
        if body and isinstance(result, dict):
            result = result.get("result")
        if reply.status != 200 or not isinstance(result, dict) or result.get("error"):
            problem = result.get("error") if isinstance(result, dict) else result
            raise ServerError(f"status {reply.status}: {show(problem)}", reply.status)
        return result


def parse(form: type[Reply], result: dict[str, Any]) -> Reply:
    try:
        return form.model_validate(result)
    except ValidationError as error:
        problem = error.errors()[0]
        raise ServerError(f"a reply with a bad `{problem['loc'][-1]}`: {problem['msg']}") from None
