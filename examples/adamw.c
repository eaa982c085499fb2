/* AdamW and softmax in float32, over the protocol of docs/formats.md. C99 and libm only.
 *
 *     cc -std=c99 -O2 -o adamw examples/adamw.c -lm
 *     truestep check --exec ./adamw
 *
 *     truestep vectors --rule adamw --op softmax --dtype float32 --out cases.jsonl
 *     ./adamw cases.jsonl
 *
 * -DEPS_INSIDE_ROOT and -DUNSHIFTED each plant a common fault.
 */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char OFFER[] =
    "\"protocol\":1,\"formats\":[\"float32\"],"
    "\"rules\":{\"adamw\":[\"lr\",\"betas\",\"eps\",\"weight_decay\",\"amsgrad\",\"maximize\"]},"
    "\"ops\":{\"softmax\":[\"dim\"]},\"vjps\":[\"softmax\"]";

/* ---- Reading a line. It is flat and has no spaces, so a search finds any key. ---- */

static char *line;

static void stop(const char *problem, const char *detail) {
    fprintf(stderr, "%s%s\n", problem, detail);
    exit(2);
}

static void *resized(void *memory, size_t bytes) {
    if (!(memory = realloc(memory, bytes + 1))) stop("out of memory", "");
    return memory;
}

static int read_line(FILE *file) {
    static size_t room = 1024;
    size_t length = 0;
    while (fgets((line = resized(line, room)) + length, (int)(room - length), file)) {
        length += strlen(line + length);
        if (length + 1 == room && line[length - 1] != '\n') room *= 2;
        else if (line[strspn(line, " \t\r\n")]) break;
        else length = 0; /* a blank line */
    }
    if (length && !strchr(line, '}')) stop("a line was cut short", "");
    return length > 0;
}

/* The text of the value of the key `prefix` + `name`. */
static char *field(const char *prefix, const char *name) {
    char key[80], *found;
    int length = snprintf(key, sizeof key, "\"%s%s\":", prefix, name);
    if (!(found = strstr(line, key))) stop("a line lacks the key ", key);
    return found + length;
}

static int is(const char *key, const char *value) {
    return !strncmp(field("", key), value, strlen(value));
}

static long integer(const char *key) { return strtol(field("", key), NULL, 10); }

/* Reads one number of a string or a list. `at` moves from the character before it to the next. */
static uint64_t next(char **at, int base) {
    char *start = *at + (**at != '\0');
    uint64_t number = strtoull(start, at, base);
    if (*at == start) stop("a line has too few elements", "");
    return number;
}

static double next_double(char **at) {
    uint64_t bits = next(at, 16);
    double value;
    return memcpy(&value, &bits, sizeof value), value;
}

static float next_float(char **at) {
    uint32_t bits = (uint32_t)next(at, 16);
    float value;
    return memcpy(&value, &bits, sizeof value), value;
}

static double real(const char *key) {
    char *at = field("", key);
    return next_double(&at);
}

/* The product of the sizes of a shape's axes from `first` on. */
static size_t product(const char *key, long first) {
    size_t total = 1;
    char *at = field("", key);
    for (long axis = 0; at[0] != ']' && at[1] != ']'; axis++) {
        size_t size = next(&at, 10);
        if (axis >= first) total *= size;
    }
    return total;
}

static long rank(const char *key) {
    long axes = 0;
    for (char *at = field("", key); at[0] != ']' && at[1] != ']'; next(&at, 10)) axes++;
    return axes;
}

/* ---- The arrays of one request. Those with a name are its answer. ---- */

static struct { const char *name; float *values; } arrays[5];
static size_t array_count, length;

static float *array(const char *key, const char *answer) {
    float *values = resized(NULL, length * sizeof *values);
    char *at = field("", key);
    for (size_t i = 0; i < length; i++) values[i] = next_float(&at);
    arrays[array_count].name = answer;
    return arrays[array_count++].values = values;
}

/* An array that is updated in place. */
static float *updated(const char *key) { return array(key, key); }

/* ---- The code under test. ---- */

static void adamw(void) {
    length = product("shape", 0);
    char *betas = field("", "option.betas");
    double beta1 = next_double(&betas), beta2 = next_double(&betas), lr = real("option.lr");
    double t = integer("state.step") + 1.0;
    float rate = lr / (1 - pow(beta1, t)), bias2 = 1 - pow(beta2, t);
    float eps = real("option.eps"), keep = 1 - lr * real("option.weight_decay");
    float sign = is("option.maximize", "true") ? -1 : 1;
    float *p = updated("param"), *grad = array("grad", NULL);
    float *m = updated("state.exp_avg"), *v = updated("state.exp_avg_sq");
    float *top = is("option.amsgrad", "true") ? updated("state.max_exp_avg_sq") : v;
    for (size_t i = 0; i < length; i++) {
        float g = sign * grad[i];
        m[i] = (float)beta1 * m[i] + (float)(1 - beta1) * g;
        v[i] = (float)beta2 * v[i] + (float)(1 - beta2) * g * g;
        top[i] = fmaxf(top[i], v[i]);
#ifdef EPS_INSIDE_ROOT
        p[i] = keep * p[i] - rate * m[i] / sqrtf(top[i] / bias2 + eps);
#else
        p[i] = keep * p[i] - rate * m[i] / (sqrtf(top[i] / bias2) + eps);
#endif
    }
}

/* One row, whose elements are `stride` apart below `end`. With a cotangent, it gives the VJP. */
static void softmax_row(float *x, const float *cotangent, size_t end, size_t stride) {
    float top = -INFINITY, sum = 0, dot = 0;
    for (size_t i = 0; i < end; i += stride) top = fmaxf(top, x[i]);
#ifdef UNSHIFTED
    top = 0;
#endif
    for (size_t i = 0; i < end; i += stride) sum += x[i] = expf(x[i] - top);
    for (size_t i = 0; i < end; i += stride) x[i] /= sum;
    if (!cotangent) return;
    for (size_t i = 0; i < end; i += stride) dot += cotangent[i] * x[i];
    for (size_t i = 0; i < end; i += stride) x[i] *= cotangent[i] - dot;
}

static void softmax(int is_vjp) {
    length = product("shape.input", 0);
    long dim = integer("option.dim");
    if (dim < 0) dim += rank("shape.input");
    size_t block = product("shape.input", dim), stride = product("shape.input", dim + 1);
    float *x = array("input", is_vjp ? "grad_input" : "output");
    float *cotangent = is_vjp ? array("cotangent", NULL) : NULL;
    for (size_t start = 0; start < length; start += block)
        for (size_t i = start; i < start + stride; i++)
            softmax_row(x + i, is_vjp ? cotangent + i : NULL, block, stride);
}

/* Works out the answer to the line, if it is one that this program has. */
static int compute(void) {
    while (array_count) free(arrays[--array_count].values);
    if (!is("format", "\"float32\"")) return 0;
    if (is("kind", "\"step\"")) return is("rule", "\"adamw\"") ? adamw(), 1 : 0;
    return is("op", "\"softmax\"") ? softmax(is("kind", "\"vjp\"")), 1 : 0;
}

/* ---- Answering truestep. ---- */

static void print_array(const char *name, const float *values) {
    printf(",\"%s\":\"", name);
    for (size_t i = 0; i < length; i++) {
        uint32_t bits;
        memcpy(&bits, values + i, sizeof bits);
        printf(i ? " %08" PRIx32 : "%08" PRIx32, bits);
    }
    printf("\"");
}

static int serve(void) {
    while (read_line(stdin)) {
        printf("{\"id\":%ld", integer("id"));
        if (is("kind", "\"hello\"")) printf(",%s", OFFER);
        else if (!compute()) printf(",\"refused\":\"not offered\"");
        else
            for (size_t k = 0; k < array_count; k++)
                if (arrays[k].name) print_array(arrays[k].name, arrays[k].values);
        printf("}\n");
        fflush(stdout);
    }
    return 0;
}

/* ---- Checking a file of vectors, with no Python. ---- */

static long judged, failed;

static void judge(const char *name, const float *values) {
    char *lows = field("low.", name), *highs = field("high.", name);
    char *decided = field("decided.", name);
    for (size_t i = 0; i < length; i++) {
        float low = next_float(&lows), high = next_float(&highs);
        if (!next(&decided, 10)) continue;
        judged++;
        if (!(low <= values[i] && values[i] <= high) && failed++ < 5) /* NaN is outside */
            printf("case %ld: %s[%zu] is %.9g, not in [%.9g, %.9g]\n", integer("id"), name, i,
                   values[i], low, high);
    }
}

static int check(const char *path) {
    FILE *file = fopen(path, "r");
    if (!file) stop("cannot open ", path);
    if (!read_line(file) || integer("vectors") != 1) stop("no vectors of version 1 in ", path);
    long left = integer("cases"), skipped = 0;
    for (; read_line(file); left--) {
        if (!compute()) skipped++;
        for (size_t k = 0; k < array_count; k++)
            if (arrays[k].name) judge(arrays[k].name, arrays[k].values);
    }
    fclose(file);
    if (left) stop("the number of cases is not the one in the first line of ", path);
    printf("%ld of %ld elements failed; %ld cases skipped\n", failed, judged, skipped);
    return failed ? 1 : judged ? 0 : 2;
}

int main(int argc, char **argv) { return argc > 1 ? check(argv[1]) : serve(); }
