// In a product with masked weights, a weight of 0 lets a hidden infinity or NaN through, as NaN.

struct Arguments {
    uint64 weights, values, out;  // batches of (rows, terms), (terms, width) and (rows, width)
    uint64 seen;  // in the shape of the weights
    int64 size, rows, terms, width;
};

// Works each NaN of the product out again, from only the terms that are seen.
KERNEL(mend_product, Arguments, MOST_THREADS) {
    int64 at = thread_number();
    if (at >= a.size || load_one(a.out, at) == load_one(a.out, at)) return;
    int64 line = at / a.width, values = line / a.rows * a.terms * a.width + at % a.width;
    double total = 0;
    for (int64 term = 0; term < a.terms; ++term) {
        if (!element<bool>(a.seen, line * a.terms + term)) continue;
        double weight = load_one(a.weights, line * a.terms + term);
        total += weight * load_one(a.values, values + term * a.width);
    }
    store_one(a.out, at, total);
}
