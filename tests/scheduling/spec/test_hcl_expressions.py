import pytest

from tests.scheduling.spec.job_texts import hcl, read, refusal, value_of, with_value


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("1 + 2 * 3 - -4", "11"),
        ("0.1 * 30", "3"),
        ("10 / 4", "2.5"),
        ("-7 % 3", "-1"),
        ("12.10", "12.1"),
        ("1e3", "1000"),
        ('"2" + 3', "5"),
        ("1 == true", "false"),
        ("[1, 2] == [1, 2] && !(2 <= 1)", "true"),
        ("false && {}.absent", "false"),
        ('2 > 1 ? "yes" : {}.absent', "yes"),
        ("{ a = { b = [1, 2] } }.a.b[1]", "2"),
        ("[[1, 2]].0[1]", "2"),
        (r'"\u00e9\t\"\\"', 'é\t"\\'),
        ('"a${1 + 1}b%%{c}"', "a2b%{c}"),
        ('"$${meta.${lower("RACK")}}"', "${meta.rack}"),
        ("meta.rack", "${meta.rack}"),
        ('"${attr.unique.network.ip-address}"', "${attr.unique.network.ip-address}"),
        ('"rack-${meta.rack}"', "rack-${meta.rack}"),
        ('"%{ if 1 > 2 }a%{ else }b%{ endif }"', "b"),
        ('"%{ for i, x in ["a", "b"] ~}  ${i}${x} %{~ endfor }"', "0a1b"),
        ('<<-EOT\n  a "${1 + 1}" \\n\n    b\n  EOT', 'a "2" \\n\n  b\n'),
        ("<<EOT\n%{ for x in [1, 2] ~}\n ${x},\n%{ endfor ~}\nEOT", " 1,\n 2,\n"),
        ('<<EOT\n${join("}", [\n"a",\n"b"])}\nEOT', "a}b\n"),
    ],
)
def test_expressions_have_the_value_that_nomad_gives(expression, expected):
    assert value_of(expression) == expected


@pytest.mark.parametrize(
    ("expression", "as_json"),
    [
        ('[for k, v in { b = 1, a = 2, c = 0 } : "${k}${v}" if v > 0]', '["a2","b1"]'),
        ('{ for x in ["a", "b", "a"] : x => 1... }', '{"a":[1,1],"b":[1]}'),
        ('{ "a b" = 1, (upper("c")) = 2, d: 3 }', '{"C":2,"a b":1,"d":3}'),
        ("[{ a = 1 }, { a = 2 }][*].a", "[1,2]"),
        ("max([1, 5, 2]...)", "5"),
        ('[try({}.b, "x"), can(regex("^a", "b"))]', '["x",false]'),
        ('format("%s-%03d-%.2f-%q-%v-%3s%%", "a", 7, 1.5, "q", true, "r")',
         '"a-007-1.50-\\"q\\"-true-  r%"'),
        ('formatlist("GPU-%s", split(",", "a,b"))', '["GPU-a","GPU-b"]'),
        (r'regex_replace("ab12", "([a-z]+)(\\d+)", "$2-$1")', '"12-ab"'),
        (r'regexall("\\d+", "1 22")', '["1","22"]'),
        ('[substr("hello", -3, 2), title("tesla t4"), trimprefix("GPU-a", "GPU-")]',
         '["ll","Tesla T4","a"]'),
        ('[replace("a-b", "-", "/"), trim("?a!", "!?"), indent(2, "a\\nb")]',
         '["a/b","a","a\\n  b"]'),
        ("[range(3), range(1, 10, 4), range(2, 0)]", "[[0,1,2],[1,5,9],[2,1]]"),
        ("distinct(flatten([[1], [[2, 1]]]))", "[1,2]"),
        ('sort(compact(concat(["b", ""], [null, "a"])))', '["a","b"]'),
        ('[element(["a", "b"], 3), index(["a", "b"], 0), lookup({}, "b", 5)]', '["b","a",5]'),
        ("values(merge({ b = 1, a = 1 }, { a = 2 }))", "[2,1]"),
        ('zipmap(["a"], slice([1, 2, 3], 1, 2))', '{"a":2}'),
        ("chunklist(reverselist([1, 2, 3]), 2)", "[[3,2],[1]]"),
        ('setproduct(setunion(["b"], ["a"]), setintersection([1, 2], [2]))', '[["a",2],["b",2]]'),
        ('[coalesce(null, "a"), coalescelist([], [1]), contains([1], true)]', '["a",[1],false]'),
        ('[ceil(1.2), floor(-1.2), pow(2, 10), parseint("ff", 16)]', "[2,-2,1024,255]"),
        ('convert(["1"], list(number))', "[1]"),
        (r'jsondecode("{\"a\": [2.5]}").a', "[2.5]"),
        ('[base64decode(base64encode("é")), substr(sha256("a"), 0, 6)]', '["é","ca9781"]'),
    ],
)  # fmt: skip
def test_collections_and_functions(expression, as_json):
    assert value_of(f"jsonencode({expression})") == as_json


@pytest.mark.parametrize(
    ("expression", "cause"),
    [
        ('file("ids.txt")', "Pass its value as a variable"),
        ('try(file("ids.txt"), "fallback")', "Pass its value as a variable"),
        ('jion(",", [])', 'Did you mean "join"?'),
        ('upper("a", "b")', "cannot take 2 arguments"),
        ('format("%s", "a", "b")', "leaves an argument unused"),
        ('["a", "b"]', "found a list. Use text"),
        ("1 / 0", "division"),
        ("1e999999", "too large"),
        ("[1][1]", "has no item 1"),
        ('{ for x in [1, 1] : x => x }["1"]', "comes twice"),
        (r'"\d+"', "For a backslash, write two"),
        (r'"\u0000"', "not a usable escape"),
        (r'"\ud800"', "not a usable escape"),
        ('base64decode("AA==")', "NUL"),
        (r'jsondecode("\"\\ud800\"")', "has no result"),
        ('"%{ if true }a"', "has no end"),
        ('"a%{ endfor }"', "has no start"),
        ("<<EOT\n${a\nEOT", "never closed"),
        ('regex("(?=a)", "a")', "not valid RE2"),
    ],
)
def test_an_expression_with_no_value_is_refused_with_its_line(expression, cause):
    message = refusal(with_value(expression))
    assert message.startswith("line 5: cannot read value")
    assert cause in message


def test_expressions_that_do_not_bear_on_placement_are_left_alone():
    job = hcl(
        top='variable "token" {};locals { script = file("run.sh") }',
        task="env { TOKEN = var.token };template { data = local.script };"
        'dynamic "artifact" {;for_each = fileset(".", "*");content { source = "x" };}',
    )
    assert read(job).demand == read(hcl()).demand


def test_a_failure_inside_a_local_names_both_lines():
    message = refusal(hcl(top='locals { n = file("n") }', group="count = local.n"))
    assert message.startswith("line 5: cannot read count (see line 1): file()")
