"""Small decoders with a growing cache, and the original run step by step as their judge."""

import numpy as np
import onnx

from graphs import make, run

WORDS, WIDTH, HEADS, POSITIONS, ENCODED = 43, 32, 2, 24, 5
_HEAD = WIDTH // HEADS
_CACHE = f"float[batch,{HEADS},%s,{_HEAD}]"
_WEIGHTS = {
    "words": (WORDS, WIDTH),
    "places": (POSITIONS, WIDTH),
    **dict.fromkeys(("wq", "wk", "wv", "wo", "xq", "xk", "xv"), (WIDTH, WIDTH)),
    "head": (WIDTH, WORDS),
    "in_heads": [0, 0, HEADS, _HEAD],
    "as_one": [0, 0, WIDTH],
    "gain": np.full(WIDTH, 0.4, np.float32),
    "scale": 0.25,
    "lowest": np.finfo(np.float32).min.item(),
    "nothing": 0.0,
    "zero": 0,
    "one": 1,
    "two": 2,
    "first": [0],
    "last": [-1],
    "middle": [1, 2],
    "empty": np.zeros((0, HEADS, 1, _HEAD), np.float32),
}


def _heads(name, source, weights):
    return f"""{name}_flat = MatMul({source}, {weights}) {name}_cut = Reshape({name}_flat, in_heads)
               {name} = Transpose<perm=[0,2,1,3]>({name}_cut)"""


def _attention(name, query, keys, values, hide="Identity(%s)", weigh="Softmax<axis=-1>"):
    return f"""{name}_t = Transpose<perm=[0,1,3,2]>({keys}) {name}_raw = MatMul({query}, {name}_t)
               {name}_scores = Mul({name}_raw, scale) {name}_seen = {hide % f"{name}_scores"}
               [{name}_weigh] {name}_p = {weigh}({name}_seen)
               {name}_sum = MatMul({name}_p, {values})
               {name}_back = Transpose<perm=[0,2,1,3]>({name}_sum)
               {name} = Reshape({name}_back, as_one)"""


def _layer(*, past=True, mask=False, positions=False, causal=True, weigh="Softmax<axis=-1>"):
    """From `input_ids`, `past_k` and `past_v` to `hidden`, `all_k` and `all_v`."""
    join = "Concat<axis=2>(past_{0}, {0})" if past else "Identity({0})"
    length = "sizes = Shape(past_k) before = Gather(sizes, two)" if past else "before = Abs(zero)"
    allowed = "LessOrEqual(columns, rows)" if causal else "GreaterOrEqual(columns, zero)"
    given = "wide = Unsqueeze(attention_mask, middle) on = Cast<to=9>(wide) both = And(earlier, on)"
    return f"""{length} count = Shape(input_ids) new = Gather(count, one) total = Add(before, new)
        own = Range(before, total, one) columns = Range(zero, total, one)
        rows = Unsqueeze(own, last) earlier = {allowed}
        {given if mask else "both = Identity(earlier)"}
        bias = Where(both, nothing, lowest)
        word = Gather(words, input_ids)
        place = Gather(places, {"position_ids" if positions else "own"})
        x = Add(word, place) n = LayerNormalization(x, gain)
        {_heads("q", "n", "wq")} {_heads("k", "n", "wk")} {_heads("v", "n", "wv")}
        all_k = {join.format("k")} all_v = {join.format("v")}
        {_attention("a", "q", "all_k", "all_v", "Add(%s, bias)", weigh)}
        o = MatMul(a, wo) hidden = Add(x, o)"""


def _named(model, **names):
    """The text syntax has no dots in names."""
    graphs = [model.graph, *(a.g for n in model.graph.node for a in n.attribute if a.HasField("g"))]
    for graph in graphs:
        for value in (*graph.input, *graph.output):
            value.name = names.get(value.name, value.name)
        for side in (side for node in graph.node for side in (node.input, node.output)):
            side[:] = [names.get(name, name) for name in side]
    onnx.checker.check_model(model)
    return model


def _ids(*, mask=False, positions=False, **_):
    inputs = ["int64[batch,tokens] input_ids"] + ["int64[batch,total] attention_mask"] * mask
    return ", ".join(inputs + ["int64[batch,tokens] position_ids"] * positions)


def decoder(more_inputs="", ending="logits = MatMul(hidden, head)", **form):
    """With the names that Optimum gives."""
    past, total = _CACHE % "past", _CACHE % "total"
    model = make(
        f"""({_ids(**form)}, {past} past_k, {past} past_v {more_inputs})
            => (float[batch,tokens,{WORDS}] logits, {total} all_k, {total} all_v)""",
        f"{_layer(**form)} {ending}",
        **_WEIGHTS,
    )
    return _named(
        model,
        past_k="past_key_values.0.key",
        past_v="past_key_values.0.value",
        all_k="present.0.key",
        all_v="present.0.value",
    )


def stacked(**form):
    """Keys and values lie in one tensor, from `memory` to `grown`."""
    cache = f"float[2,1,{HEADS},?,{_HEAD}]"
    return make(
        f"({_ids(**form)}, {cache} memory) => (float[1,?,{WORDS}] logits, {cache} grown)",
        f"""past_k = Gather(memory, zero) past_v = Gather(memory, one) {_layer(**form)}
            logits = MatMul(hidden, head) top = Unsqueeze(all_k, first)
            bottom = Unsqueeze(all_v, first) grown = Concat<axis=0>(top, bottom)""",
        **_WEIGHTS,
    )


def merged():
    """With cross-attention, and an If between the first call and the later ones, as Whisper's."""

    def branch(name, keys, values, before, *, past):
        return f"""{name} () => (float[?,?,?] scores, float[?,?,?,?] all_k, float[?,?,?,?] all_v,
                                 float[?,?,?,?] own_k, float[?,?,?,?] own_v) {{
            {_layer(past=past)} {before} m = LayerNormalization(hidden, gain)
            {_heads("c", "m", "xq")}
            {_attention("b", "c", keys, values)} y = Add(hidden, b) scores = MatMul(y, head) }}"""

    made = f"{_heads('own_k', 'encoded', 'xk')} {_heads('own_v', 'encoded', 'xv')}"
    placeholders = "own_k = Identity(empty) own_v = Identity(empty)"
    past, total, cross = (_CACHE % name for name in ("past", "total", "frames"))
    model = make(
        f"""({_ids()}, float[batch,frames,{WIDTH}] encoded, {past} past_k, {past} past_v,
             {cross} cross_k, {cross} cross_v, bool[1] use_cache_branch)
            => (float[batch,tokens,{WORDS}] logits, {total} dk, {total} dv,
                {cross} ek, {cross} ev)""",
        f"""logits, dk, dv, ek, ev = If(use_cache_branch) <
            then_branch = {branch("later", "cross_k", "cross_v", placeholders, past=True)},
            else_branch = {branch("start", "own_k", "own_v", made, past=False)}>""",
        **_WEIGHTS,
    )
    return _named(
        model,
        encoded="encoder_hidden_states",
        past_k="past_key_values.0.decoder.key",
        past_v="past_key_values.0.decoder.value",
        cross_k="past_key_values.0.encoder.key",
        cross_v="past_key_values.0.encoder.value",
        dk="present.0.decoder.key",
        dv="present.0.decoder.value",
        ek="present.0.encoder.key",
        ev="present.0.encoder.value",
    )


def calls(path, counts, seed=1):
    """What a user gives in each call, for `counts` tokens. The mask hides the second token."""
    names = {spec.name for spec in onnx.load(path).graph.input}
    random, past, made = np.random.default_rng(seed), 0, []
    encoded = random.standard_normal((1, ENCODED, WIDTH)).astype(np.float32)
    for count in counts:
        call = {
            "input_ids": random.integers(0, WORDS, (1, count)),
            "attention_mask": (np.arange(past + count) != 1).astype(np.int64)[None],
            "position_ids": np.arange(past, past + count)[None] + 2,
            "encoder_hidden_states": encoded,
            "use_cache_branch": np.array([past > 0]),
        }
        made.append({name: array for name, array in call.items() if name in names})
        past += count
    return made


def by_hand(path, given):
    """The original's logits in each call, on its own cache."""
    inputs = [spec.name for spec in onnx.load(path).graph.input if spec.name not in given[0]]
    sizes = {"memory": (2, 1, HEADS, 0, _HEAD)}
    cache = {name: np.zeros(sizes.get(name, (1, HEADS, 0, _HEAD)), np.float32) for name in inputs}
    logits = []
    for call in given:
        first, *grown = run(path, cache | call).values()
        cache |= {name: array for name, array in zip(inputs, grown, strict=True) if array.size}
        logits.append(first)
    return logits
