# Prints `batches` batches of random EFA requests for vendor.c and nic_probe, some of which fail.
function pick(limit) { return int(rand() * limit) }
BEGIN {
    srand(batches)
    split("inline send read write", verbs)
    for (; batches > 0; batches--) {
        for (left = 1 + pick(pick(2) ? 40 : 3); left > 0; left--) {
            verb = verbs[1 + pick(4)]
            size = verb == "inline" ? pick(33) : 1 + pick(8928)
            spoiled = pick(30) == 0
            # Now and then the buffer is missing, or too short.
            if (verb ~ /inline|send/ && !spoiled && pick(30))
                print "receive", pick(30) ? 8928 : 16, 32768 + pick(16384), 0, 0
            print verb, size, pick(16384), 32768 + pick(16384), spoiled
        }
        print "poll 0 0 0 0"
        if (pick(10) == 0) print "arm 0 0 0 0"
    }
}
