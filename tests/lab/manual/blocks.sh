# shellcheck shell=bash
# Reads the code out of the manual's pages. Source it after ../lib.sh.

# manual_blocks PAGE: prints "LINE LANGUAGE" for each fenced block, where LINE is its fence's.
# An indented block has no language to say how it is checked, so it is an error.
manual_blocks() {
    awk '/^```/ { if (inside = !inside) print NR, substr($0, 4) }
        !inside && previous == "" && /^    / { print FILENAME ":" NR ": fence this block" >"/dev/stderr"; exit 1 }
        { previous = $0 }' "$LAB_ROOT/$1"
}

# manual_block PAGE LINE: the text of the block whose fence is on that line.
manual_block() { sed -n "$(($2 + 1)),\${/^\`\`\`/q;p}" "$LAB_ROOT/$1"; }

# manual_spans PAGE: the code that stands inside sentences and tables, one span a line.
manual_spans() {
    # shellcheck disable=SC2016 # These are Markdown's backquotes.
    sed '/^```/,/^```/d' "$LAB_ROOT/$1" | paste -sd ' ' | grep -oP '`\K[^`]+(?=`)`' | tr -d '`'
}
