# Sourced by the scripts that need a Go program at a fixed version.

tools=${XDG_CACHE_HOME:-$HOME/.cache}/lnetgo-ci
export PATH=$tools:$PATH

# need_tool NAME PACKAGE VERSION builds the program, unless the one on PATH is that version.
need_tool() {
	local built
	built=$(go version -m "$(command -v "$1")" 2>/dev/null | awk '$1 == "mod" { print $3 }') || true
	if [[ $built != "$3" ]]; then
		GOBIN=$tools CGO_ENABLED=0 go install "$2@$3"
		hash -r
	fi
}
