# shellcheck shell=bash
# The light check, for a command that cannot run here. Source it after ../lib.sh.

manual_targets=$(cargo metadata --manifest-path "$LAB_ROOT/Cargo.toml" --no-deps --format-version 1 |
    jq -r '.packages[] | "-p \(.name)", (.targets[] | "--\(.kind[0]) \(.name)")')

# names_exist: each command on standard input names only options, Cargo targets, suites and files
# that exist. A word in capitals or brackets stands for the reader's own, and ends the check.
names_exist() {
    local words word previous
    sed -E 's/ && /\n/g' | sed -E 's/ +[#>[].*//; s/^([A-Z_]+=\S+ )+//; s/( -\S+)? [A-Z]{2}.*//' |
        while read -ra words; do
            echo "${words[*]}"
            case ${words[0]:-} in
            tautline) "${words[@]}" --help >/dev/null ;;
            cargo)
                for word in "${words[@]}"; do
                    [[ $word != -- ]] || break
                    [[ ! ${previous:-} =~ ^(-p|--example|--bench|--test|--bin)$ ]] ||
                        grep -qxe "$previous $word" <<<"$manual_targets"
                    previous=$word
                done
                previous=
                ;;
            tests/lab/run)
                for word in "${words[@]:1}"; do
                    [[ $word == --quick || -x $LAB_ROOT/tests/lab/suites/$word ]]
                done
                ;;
            target/* | *NAME*) ;;
            */*) [[ ! -d $LAB_ROOT/${words[0]%%/*} || ${words[0]} == /* || -e $LAB_ROOT/${words[0]} ]] ;;
            esac
        done
}
