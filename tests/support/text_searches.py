"""Tiny decoders like GPT, T5 and Whisper, within ONNX Runtime's operators that generate text."""

import numpy as np

from support import node_model, normal, parse

VOCABULARY, WIDTH, EOS, PAD, START = 11, 8, 3, 0, 1
PLAIN = "MultiHeadAttention<unidirectional=1"
IN_PLACE = "DecoderMaskedMultiHeadAttention<past_present_share_buffer=1"
CACHE = "float[B, 2, {}, 4]"


def _graph(inputs, outputs, body, vocabulary):
    weights = {
        "embedding": normal(vocabulary, WIDTH),
        "places": normal(40, WIDTH),
        "mixing": normal(WIDTH, WIDTH),
        "head": normal(WIDTH, vocabulary) * 0.4,
        "favour": (np.arange(vocabulary) == EOS).astype(np.float32),
        "as_heads": np.array([0, 0, 2, 4]),
    }
    used = {name: x for name, x in weights.items() if name in body}
    return parse(f"({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {body} }}", 17, **used).graph


def _logits(*terms):
    return f"total = Sum({', '.join(terms)}) raw = MatMul(total, head) logits = Add(raw, favour)"


def _heads(name, x):
    return f"{name}_split = Reshape({x}, as_heads) {name} = Transpose<perm=[0, 2, 1, 3]>({name}_split) "


def gpt(gain=1.0, vocabulary=VOCABULARY, in_place=False):
    past = "float[2, B, 2, {}, 4]"
    inputs = ["int32[B, S] input_ids", "int32[B, S] position_ids", "int32[B, T] attention_mask"]
    body = f"""
        words = Gather(embedding, input_ids) where = Gather(places, position_ids) x = Add(words, where)
        projection = Concat<axis=1>(mixing, mixing, mixing)
        attended, present_0 = com.microsoft.Attention<num_heads=2, unidirectional=1, scale={0.1 * gain},
            past_present_share_buffer={int(in_place)}>(
            x, projection, zeros, attention_mask, past_0{", , past_sequence_length" * in_place})
        {_logits("x", "attended")}"""
    body = f"zeros = Constant<value_floats={[0.0] * 3 * WIDTH}>() {body}"
    outputs = [f"float[B, S, {vocabulary}] logits", past.format("T") + " present_0"]
    inputs += [past.format("P") + " past_0", *["int32[1] past_sequence_length"] * in_place]
    return {"decoder": _graph(inputs, outputs, body, vocabulary)}


def _decoding(ids, past, cross, mask, attention=PLAIN):
    """Attention to the earlier tokens, and then to the encoder's output."""
    return f"""
        x = Gather(embedding, {ids}) mixed = MatMul(x, mixing)
        attended, present_key_self_0, present_value_self_0 =
            com.microsoft.{attention}, num_heads=2, scale=0.2>(x, x, mixed{past})
        crossed = com.microsoft.MultiHeadAttention<num_heads=2>(
            attended, {cross}_key_cross_0, {cross}_value_cross_0{mask})
        {_logits("x", "attended", "crossed")}"""


def _caches(tense, kind, length):
    return [f"{CACHE.format(length)} {tense}_{part}_{kind}_0" for part in ("key", "value")]


def encoder_and_decoder(
    whisper=False, reads_prompt=True, hidden_states=False, vocabulary=VOCABULARY, in_place=False, tokens=1
):
    mask = "" if whisper else ", , encoder_attention_mask"
    masks = [] if whisper else ["int32[B, E] encoder_attention_mask"]
    logits, hidden = f"float[B, S, {vocabulary}] logits", f"float[B, E, {WIDTH}] encoder_hidden_states"
    if whisper:
        inputs = [f"float[B, {WIDTH}, E] encoder_input_ids"]
        body = "encoder_hidden_states = Transpose<perm=[0, 2, 1]>(encoder_input_ids) "
    else:
        inputs = ["int32[B, E] encoder_input_ids", *masks]
        body = "encoder_hidden_states = Gather(embedding, encoder_input_ids) "
    body += "values = MatMul(encoder_hidden_states, mixing) "
    body += _heads("present_key_cross_0", "encoder_hidden_states") + _heads("present_value_cross_0", "values")
    outputs = _caches("present", "cross", "E")
    if reads_prompt:
        inputs.append("int32[B, S] decoder_input_ids")
        outputs = [logits, hidden, *_caches("present", "self", "S"), *outputs]
        body += _decoding("decoder_input_ids", "", "present", mask)
    encoder = _graph(inputs, outputs, body, vocabulary)
    inputs = [f"int32[B, {tokens}] input_ids", *masks, *[hidden] * hidden_states]
    inputs += [*_caches("past", "self", "P"), *_caches("past", "cross", "E")]
    body = _decoding("input_ids", ", , , , past_key_self_0, past_value_self_0", "past", mask)
    if in_place:
        inputs += ["int32[1] past_sequence_length", "int32[1] beam_width", "int32[N, W, L] cache_indirection"]
        past = ", , , past_key_self_0, past_value_self_0, past_sequence_length, beam_width, cache_indirection"
        body = _decoding("input_ids", past, "past", mask, IN_PLACE)
    decoder = _graph(inputs, [logits, *_caches("present", "self", "T")], body, vocabulary)
    kind = 2 if whisper else 1
    return {"encoder": encoder, "decoder": decoder, "model_type": kind, "decoder_start_token_id": START}


def ints(*values):
    return np.array(values, np.int32)


def floats(*values):
    return np.array(values, np.float32)


def search_model(op_type, *inputs, outputs=1, **attributes):
    """The sizes of the inputs that have several axes are left open."""
    attributes = {"eos_token_id": EOS, "pad_token_id": PAD} | attributes
    model, feeds = node_model(
        op_type, *inputs, outputs=outputs, opset=17, domain="com.microsoft", **attributes
    )
    for info in model.graph.input:
        if feeds[info.name].ndim > 1:
            for axis in info.type.tensor_type.shape.dim:
                axis.Clear()
    return model, feeds
