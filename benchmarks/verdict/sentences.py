"""MiniLM, as a search of an index: each query is a paraphrase of one generated sentence."""

import itertools

import engine
import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper
from subject import CALIBRATION, VERIFICATION, Subject
from tokenizers import Tokenizer

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
LENGTH = 14
QUERIES = 100

# The index has the first of each pair, and the queries have the second.
WHO = [
    ("a doctor", "the physician"),
    ("a child", "the little kid"),
    ("a cook", "the chef"),
    ("a policeman", "the cop"),
    ("a lawyer", "the attorney"),
    ("a pilot", "the aviator"),
]
WHAT = [
    ("buys a car", "purchases an automobile"),
    ("reads a book", "studies a novel"),
    ("repairs a bicycle", "fixes a bike"),
    ("feeds a dog", "feeds puppies"),
    ("takes a photo", "snaps pictures"),
    ("falls asleep", "is napping"),
]
WHERE = [
    ("at the beach", "by the seashore"),
    ("in the forest", "in the woods"),
    ("in the rain", "during a downpour"),
    ("at night", "after dark"),
    ("on a train", "aboard the railway"),
    ("in winter", "in the snow"),
]


def _with_pooling(model):
    """Adds what sentence-transformers does afterwards: the tokens' mean, at unit length."""
    graph = model.graph
    graph.initializer.append(numpy_helper.from_array(np.float32(1e-12), "pool/least"))
    make = helper.make_node
    graph.node.extend(
        [
            make("Cast", ["attention_mask"], ["pool/mask"], to=onnx.TensorProto.FLOAT),
            make("Unsqueeze", ["pool/mask"], ["pool/weights"], axes=[2]),
            make("Mul", [graph.output[0].name, "pool/weights"], ["pool/tokens"]),
            make("ReduceSum", ["pool/tokens"], ["pool/sum"], axes=[1], keepdims=0),
            make("ReduceL2", ["pool/sum"], ["pool/length"], axes=[1]),
            make("Max", ["pool/length", "pool/least"], ["pool/divisor"]),
            make("Div", ["pool/sum", "pool/divisor"], ["embedding"]),
        ]
    )
    graph.output[0].CopyFrom(
        helper.make_tensor_value_info("embedding", onnx.TensorProto.FLOAT, [1, 384])
    )
    return model


def _with_berts_mask(model):
    """Masks with -1e4, as BERT does: the calibrators' histograms fail on the lowest float."""
    constants = [node.attribute[0].t for node in model.graph.node if node.op_type == "Constant"]
    for tensor in (*constants, *model.graph.initializer):
        if not tensor.dims and numpy_helper.to_array(tensor) < -1e30:
            tensor.CopyFrom(numpy_helper.from_array(np.float32(-1e4), tensor.name))
    return model


def minilm(rng):
    model = onnx.load(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
    model = _with_pooling(_with_berts_mask(model))
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_truncation(LENGTH)
    tokenizer.enable_padding(length=LENGTH)
    stories = list(itertools.product(WHO, WHAT, WHERE))

    def encode(chosen, wording):
        texts = [" ".join(pair[wording] for pair in stories[index]) for index in chosen]
        rows = [tokenizer.encode(text) for text in texts]
        fields = {"input_ids": "ids", "attention_mask": "attention_mask"}
        fields["token_type_ids"] = "type_ids"
        return {
            name: np.array([[getattr(row, field)] for row in rows], np.int64)
            for name, field in fields.items()
        }

    # The original makes the index, as a server would; the copy on the device embeds the queries.
    index = engine.run(model, encode(range(len(stories)), 0))[0]["embedding"][:, 0]
    ends = np.cumsum([CALIBRATION, VERIFICATION, QUERIES])
    *sets, _ = np.split(rng.permutation(len(stories)), ends)

    def score(outputs):
        return 100 * np.mean((outputs["embedding"][:, 0] @ index.T).argmax(1) == sets[-1])

    feeds = [encode(chosen, 1) for chosen in sets]
    return Subject("embedding", "retrieval accuracy", model, *feeds, score)
