# Reads CHANGELOG.md and then apidiff's report, and fails on a break that is not listed.
# A break is listed when the first section has its name in backquotes, in the form
# `package`, `package.Name` or `package.Type.Member`.
NR == FNR {
	sections += /^## /
	if (sections == 1) listed = listed $0 "\n"
	next
}
/^Incompatible changes/ { kind = "break" }
/^Compatible changes/ { kind = "addition" }
/^- / {
	name = $2 == "package" ? $3 : $2
	sub(module "/", "", name)
	gsub(/^\.\/|[(*):,]/, "", name)
	# The examples are to be copied, and promise nothing.
	if (name ~ /^examples\//) next
	sub(/.*\//, "", name)
	label = kind == "break" && !index(listed, "`" name "`") ? "unlisted break" : kind
	print label ":" substr($0, 2)
	count[label]++
}
END {
	printf "since %s: %d additions, %d listed breaks, %d unlisted\n", revision, count["addition"], count["break"], count["unlisted break"]
	exit count["unlisted break"] > 0
}
