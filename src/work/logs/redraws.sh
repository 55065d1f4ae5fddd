# shellcheck shell=bash
# without_redraws FILE FROM TO MOST: if those bytes hold a carriage return, prints up to MOST bytes of them, less
# each state of a progress bar that the next one is drawn over. A state that moves the cursor stays.
without_redraws() {
  local part=(dd if="$1" bs=1M 'iflag=skip_bytes,count_bytes' skip="$2" count="$(($3 - $2))" status=none)
  local cr=$'\r' esc=$'\e'
  [[ $("${part[@]}" 2>/dev/null | tr -dc '\r' 2>/dev/null | head -c 1) ]] || return 0
  local drawn_over="^[^$cr\\n]*\\n($esc\\[[0-9;]*[mK])*[^$cr$esc]" moves="^[^\\n]*$esc\\[[0-9;]*[A-HJ]"
  # With the two line ends swapped, sed holds two states at a time, and not a whole bar.
  "${part[@]}" | tr -s '\r' | tr '\r\n' '\n\r' |
    LC_ALL=C sed -E -e '$!N' -e "/$drawn_over/{" -e "/$moves/!D" -e '}' -e 'P;D' | tr '\r\n' '\n\r' | head -c "$4"
}
