def test_a_long_sum_of_terms_that_hold_a_larger_sum():
    graph = """(float[6, 32, 17] x, float[32, n] z) => (y) {
        s = ReduceSum(x, last)  p = Mul(z, s)  y = ReduceSum(p, last) }"""
    Checked(parse(graph, last=np.array([-1])), atol=1e-4).sweep(n=[3, 40])
