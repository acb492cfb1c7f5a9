"""Every pass inside `steer` is steered as it was scored, or is an error; and no other pass is."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from steerguard import InputError, SteeringVector, steer
from tests import oracle, tiny

VECTOR = SteeringVector("v", {1: 3 * tiny.direction(1)})
OTHER = SteeringVector("other", {2: 3 * tiny.direction(2)})
PROMPT = list(range(5, 12))
GREEDY = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": None}


@pytest.fixture
def model():
    return tiny.model()


def ids(model, tokens=PROMPT):
    return torch.tensor([tokens], device=model.device)


def reply(model, tokens=PROMPT, **options):
    return model.generate(ids(model, tokens), **GREEDY, **options)[0, len(tokens) :].tolist()


def expected(*vectors, tokens=PROMPT, positions="decode"):
    layers = {layer: vector[layer] for vector in vectors for layer in vector.layers}
    return oracle.greedy(tiny.model(), tokens, 6, oracle.adding(layers), positions, stops=())


def test_the_replies_that_these_tests_tell_apart_differ():
    assert (
        len({tuple(expected(*vectors)) for vectors in ([], [VECTOR], [OTHER], [VECTOR, OTHER])})
        == 4
    )


@pytest.mark.slow
@pytest.mark.parametrize("way", ["forward", "blocks"])
def test_a_compiled_and_warmed_up_model_is_steered(model, way):
    if way == "forward":
        model.forward = torch.compile(model.forward, backend="eager")
    else:
        for block in model.model.layers:
            block.compile(backend="eager")
    assert reply(model) == expected()
    with steer(model, VECTOR):
        assert reply(model) == expected(VECTOR)
    assert reply(model) == expected()


class Gate:
    """A streamer that holds `generate` after its first token until it is opened."""

    def __init__(self):
        self.tokens, self.opened = [], threading.Event()

    def put(self, tokens):
        self.tokens += tokens.flatten().tolist()
        if len(self.tokens) > len(PROMPT):
            assert self.opened.wait(30)

    def end(self):
        pass


def test_a_streaming_thread_that_outlives_the_block_is_steered_to_its_end(model):
    gate = Gate()
    with steer(model, VECTOR):
        thread = threading.Thread(
            target=model.generate, args=[ids(model)], kwargs={**GREEDY, "streamer": gate}
        )
        thread.start()
    assert reply(model) == expected(), "meanwhile this thread is no longer steered"
    gate.opened.set()
    thread.join()
    assert gate.tokens[len(PROMPT) :] == expected(VECTOR)
    assert "generate" not in vars(model)
    assert not any(module._forward_hooks for module in model.modules())


def test_a_thread_that_starts_too_late_or_was_there_before_is_an_error(model):
    go = threading.Event()
    with pytest.raises(InputError, match="steered nothing"), steer(model, VECTOR):
        threading.Thread(target=go.wait).start()
        generate = model.generate
    go.set()
    with pytest.raises(InputError, match="block that has ended"):
        generate(ids(model), **GREEDY)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with pytest.raises(InputError, match="steered nothing"), steer(model, VECTOR):
            pool.submit(reply, model).result()


def test_overlapping_blocks_in_other_threads_each_steer_only_their_own(model):
    all_inside, start = threading.Barrier(3), threading.Thread.start

    def serve(vector):
        with steer(model, vector) if vector else torch.no_grad():
            all_inside.wait(30)
            found = reply(model)
            all_inside.wait(30)
        return found

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(serve, [VECTOR, OTHER, None])) == [
            expected(VECTOR),
            expected(OTHER),
            expected(),
        ]
    assert threading.Thread.start is start


def test_blocks_in_one_thread_add_and_may_end_in_any_order(model):
    first, second = steer(model, VECTOR), steer(model, OTHER)
    first.__enter__()
    second.__enter__()
    assert reply(model) == expected(VECTOR, OTHER)
    first.__exit__(None, None, None)
    assert reply(model) == expected(OTHER)
    second.__exit__(None, None, None)
    assert reply(model) == expected() and "generate" not in vars(model)


def test_a_prefix_cache_from_before_the_block_serves_only_where_the_prompt_is_not_steered(model):
    with torch.no_grad():
        prefix = model(ids(model, PROMPT[:4]), use_cache=True).past_key_values
    with steer(model, VECTOR):
        assert reply(model, past_key_values=copy.deepcopy(prefix)) == expected(VECTOR)
    with pytest.raises(InputError, match="cache was not steered as"), steer(model, VECTOR, "all"):
        reply(model, past_key_values=copy.deepcopy(prefix))


@pytest.mark.parametrize("positions", ["decode", "all"])
def test_a_second_turn_may_use_the_firsts_cache_only_if_every_position_is_steered(model, positions):
    cache = transformers.DynamicCache()
    with steer(model, VECTOR, positions):
        second = [*PROMPT, *reply(model, past_key_values=cache), 20, 21]
        if positions == "all":
            assert reply(model, second, past_key_values=cache) == expected(
                VECTOR, tokens=second, positions="all"
            )
        else:
            with pytest.raises(InputError, match="earlier turn"):
                reply(model, second, past_key_values=cache)


@pytest.mark.parametrize("architecture", ["llama", "qwen3.5"])
def test_a_decoding_loop_of_ones_own_is_steered(architecture):
    model = tiny.model(architecture)
    with steer(model, VECTOR), torch.no_grad():
        out, tokens = model(ids(model), use_cache=True), []
        for _ in range(4):
            tokens.append(int(out.logits[0, -1].argmax()))
            out = model(ids(model, tokens[-1:]), past_key_values=out.past_key_values)
    assert tokens == oracle.greedy(model, PROMPT, 4, oracle.adding(VECTOR.layers), stops=())
