fn main() -> std::process::ExitCode {
    towline::main()
}
