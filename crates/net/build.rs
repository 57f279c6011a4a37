//! Compiles the variadic logger that network plugins call.

fn main() {
    cc::Build::new().file("src/plugin/logger.c").compile("plugin_logger");
    println!("cargo::rerun-if-changed=src/plugin/logger.c");
}
