# Reads `go test -v`, and prints what `go test` would, with the logs of a package
# that failed. A skip fails too, unless it is for want of kernel LNet.

!/^[ |]*(=== (RUN|CONT|PAUSE)|--- PASS:) / { output = output $0 "\n" }

/^=== (RUN|CONT|NAME) / { test = $3 }
/: needs Lustre.*LNETGO_LUSTRE/ { excused[test] = 1 }
/^ *--- PASS: / { passed++ }
/^ *--- FAIL: / { failed++ }
/^ *--- SKIP: / {
	if ($3 in excused) {
		skipped++
	} else {
		failed++
		output = output "a test may not skip in CI: " $3 "\n"
		broken = 1
	}
}

/^(ok  |FAIL|\?   )\t/ {
	if (broken || $1 == "FAIL") printf "%s", output; else print
	fflush()
	output = ""
	broken = 0
	split("", excused)
}

END {
	printf "%s%d passed, %d failed, %d skipped\n", output, passed, failed, skipped
	exit failed > 0 || passed == 0
}
