"""A pytest plugin for the `triton` and `flex` targets: which of their cases run, and when a refusal is a skip.

On the CPU they are slow stand-ins, and on a GPU each variant takes seconds to compile. So only the cases in SUBSETS
run, unless `--portable=all` is given. The cases of a test that names such a target itself always run.
"""

import re

import pytest

import tilewise as tw
from support.families import family_rank, name_without_family
from support.features import documented_refusals
from support.targets import REFERENCE

# By back end and device: regular expressions, of which one must match the start of "file::test[case]".
SUBSETS = {
    ("triton", "cpu"): [
        r"test_accuracy.py::test_a_huge_scale.*32-1e\+30",
        r"test_attention_backward.py::test_a_scale",
        r"test_bias.py::test_a_row_at_the_lowest.*own_dtype",
        r"test_extreme_inputs.py::test_(causal|empty_sizes)",
        r"test_packed.py::test_rows_after",
        r"test_score_terms.py::test_rows_without",
        r"test_visibility.py::test_every_kind.*-(ranges_and_blocks|function)-1x256x256",
    ],
    # Its kernels know no kinds of mask, so those cases compile nothing new.
    ("triton", "cuda"): [
        r"test_accuracy.py::test_(a_huge_scale|grouped_heads|key_norms|lengths|masks|scales)",
        r"test_accuracy.py::test_head_dims_up_to_\d+.(3-3|96-96|256-256)",
        r"test_attention_backward.py::",
        r"test_bias.py::test_(minus_infinity|a_row_at_the_lowest|a_hidden_bias).*bfloat16",
        r"test_cache_gradients.py::test_(any_number_of_queries|masks).*bfloat16",
        r"test_deterministic.py::test_twenty_runs.*bfloat16",
        r"test_extreme_inputs.py::",
        r"test_(packed|slices|visibility|random_problems).py::.*triton_on_cuda-bfloat16",
        r"test_score_terms.py::test_(all_terms.own_dtype|each_term_alone.*bfloat16|huge_logits.*bfloat16)",
    ],
    ("flex", "cpu"): [
        r"test_accuracy.py::test_(scales|gradient_from_one_output)",
        r"test_attention_backward.py::test_(a_scale|packed|a_gradient)",
        r"test_autograd.py::test_(activation|autocast|only_one)",
        r"test_bias.py::test_(an_expanded|minus_infinity|a_row_at_the_lowest|a_hidden_bias)",
        r"test_cache_gradients.py::test_all_terms",
        r"test_compile.py::test_no_mask.*d_lse",
        r"test_dropout.py::test_slices",
        r"test_extreme_inputs.py::test_(causal|empty_sizes)",
        r"test_packed.py::test_(nan_in_the_other.*causal_documents|rows_after|keys_without)",
        r"test_score_terms.py::test_(all_terms|an_identity|rows_without|huge_logits|packed|attention_backward_over)",
        r"test_slices.py::test_slices_that_start",
        r"test_visibility.py::test_(every_kind.*1x256x256|a_block_mask_that_keeps)",
    ],
    # Each compiles three graphs.
    ("flex", "cuda"): [
        r"test_accuracy.py::test_a_huge_scale.*16-1e\+30",
        r"test_bias.py::test_a_row_at_the_lowest.*own_dtype",
        r"test_cache_gradients.py::test_any_number_of_queries.*-150",
        r"test_compile.py::test_no_mask.*d_lse",
        r"test_extreme_inputs.py::test_a_batch_of_65536.*causal",
        r"test_packed.py::test_nan_in_the_other.*-causal]",
        r"test_score_terms.py::test_(all_terms.own_dtype|an_identity_gate|a_mask_and_a_bias)",
        r"test_visibility.py::test_a_block_mask_that_keeps",
        r"test_visibility.py::test_every_kind.*-(ranges_and_blocks|head_windows|tree|function|not_window)-1x256x256",
    ],
}


def pytest_addoption(parser):
    parser.addoption(
        "--portable",
        choices=["subset", "all"],
        default="subset",
        help="which cases of the suite run on the triton and flex back ends; select one with -k, as in -k flex_on_cpu",
    )


def _portable_target(item):
    target = item.callspec.params.get("target") if hasattr(item, "callspec") else None
    return target if getattr(target, "is_portable", False) else None


def _is_named_by_its_test(item):
    marks = [mark for mark in item.iter_markers("parametrize") if mark.args[0] == "target"]
    return bool(marks) and all(case.values[0] != REFERENCE for case in marks[0].args[1])


def pytest_collection_modifyitems(config, items):
    is_all = config.getoption("portable") == "all"
    unused = {(key, pattern) for key, patterns in SUBSETS.items() for pattern in patterns}
    kept, dropped = [], []
    for item in items:
        runs = True
        if (target := _portable_target(item)) is not None:
            key, name = (target.backend, target.device), f"{item.path.name}::{name_without_family(item)}"
            matches = {(key, pattern) for pattern in SUBSETS.get(key, ()) if re.match(pattern, name)}
            unused -= matches
            # They use none of the families of CUDA kernels.
            runs = family_rank(item) == 0 and (is_all or bool(matches) or _is_named_by_its_test(item))
        (kept if runs else dropped).append(item)
    if unused and config.args_source is not config.ArgsSource.ARGS:
        raise pytest.UsageError(f"no test matches these entries of SUBSETS: {sorted(unused)}")
    items[:] = kept
    config.hook.pytest_deselected(items=dropped)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """A refusal skips the test if the call has a feature that the docs deny to the back end. Any other fails it."""
    if (target := _portable_target(item)) is None:
        return (yield)
    backend, lacking = tw.backends.named(target.backend), []
    refusal = backend.refusal

    def watched(call):
        reason = refusal(call)
        lacking[:] = documented_refusals(target.backend, call) if reason else []
        if reason and "interpreter" in reason:
            lacking.append("bf16 in its interpreter")
        return reason

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, "refusal", watched)
        try:
            return (yield)
        except tw.UnsupportedError:
            if not lacking:
                raise
    pytest.skip(f"{target.backend} does not serve {lacking[0]}")
